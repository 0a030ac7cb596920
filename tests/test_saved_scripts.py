"""A script as people save it gives the same finding as a clean one."""

import os
from dataclasses import replace

import pytest
from harness import verdict_on
from rank_logs import new_run

from torchsan.findings.suppression import suppress
from torchsan.report.terminal import verdict_lines
from torchsan.runlog.sources import keep_source, kept_source

SOURCE = """\
# A comment.
import os, torch
def main():
    print("größe"); maß = torch.ones(2)
    torch.ones(2).cuda() + maß
main()
"""
FORMS = {
    "clean": SOURCE.encode(),
    "crlf": SOURCE.replace("\n", "\r\n").encode(),
    "cr": SOURCE.replace("\n", "\r").encode(),
    "bom": SOURCE.encode("utf-8-sig"),
    "coding line": SOURCE.replace("A comment.", "-*- coding: cp1252 -*-").encode("cp1252"),
    "tabs": SOURCE.replace("    ", "\t").encode(),
    "no last newline": SOURCE.rstrip().encode(),
    "form feed and line separator": SOURCE.replace("A comment.", "\f \u2028 \x85").encode(),
    "wide characters": SOURCE.replace("größe", "大きさ🙂").encode(),
    "changes directory": SOURCE.replace("os, torch", "os, torch; os.chdir('/')").encode(),
}


def spans(verdict):
    (finding,) = verdict.findings
    marks = [(label.line, label.source[label.start : label.end]) for label in (finding.cause, finding.symptom)]
    return finding.rule.id, finding.message, marks


EXPECTED = (
    "device/mixed-operands",
    "`maß` is on the cpu, and meets a tensor on cuda:0",
    [(4, "torch.ones(2)"), (5, "torch.ones(2).cuda() + maß")],
)


@pytest.mark.parametrize("form", FORMS)
def test_same_finding_and_same_suppression(tmp_path, form):
    script = tmp_path / "déjà vu" / "mon script.py"
    script.parent.mkdir()
    script.write_bytes(FORMS[form])
    verdict = verdict_on(tmp_path, script, 1)
    cause = verdict.findings[0].cause
    assert (spans(verdict), cause.file) == (EXPECTED, str(script))
    assert "\\r" not in "".join(line.plain for line in verdict_lines(verdict))

    verdict.findings[0].cause = replace(cause, source=f"{cause.source}\t# torchsan: ignore[device]")
    assert suppress(verdict, ()).findings == []

    run = new_run(tmp_path / "for ranks")
    keep_source(run, str(script))
    assert kept_source(run, str(script)).split("\n")[3] == cause.source


@pytest.mark.parametrize("linked", ["script", "folder"])
def test_through_a_symbolic_link(tmp_path, linked):
    (tmp_path / "real").mkdir()
    (tmp_path / "real" / "train.py").write_bytes(FORMS["clean"])
    (tmp_path / "folder").symlink_to("real")
    (tmp_path / "script").symlink_to("real/train.py")
    verdict = verdict_on(tmp_path, tmp_path / ("script" if linked == "script" else "folder/train.py"), 1)
    assert spans(verdict) == EXPECTED
    assert os.path.samefile(verdict.findings[0].cause.file, tmp_path / "real" / "train.py")

"""Each demo gives the finding that docs/threads.md shows, and runs clean with each change that it shows."""

import contextlib
import functools
import re
import runpy

import pytest
import torch
from manual import DOCS, snippets

import torchsan
from torchsan.cli.demo import EXAMPLES, FOLDER

_, *SECTIONS = (DOCS / "threads.md").read_text(encoding="utf-8").split("\n## ")
THREADS = {re.search(r"torchsan demo (\S+)", section)[1]: section for section in SECTIONS}
CHANGES = [(name, diff) for name, section in THREADS.items() for diff in snippets(section, "diff")]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    forking = functools.partial(torch.multiprocessing.start_processes, start_method="fork")
    monkeypatch.setattr(torch.multiprocessing, "spawn", forking)  # It spares each rank the import of torch.

    def run(name, diff="", survives=()):
        script = tmp_path / f"{name.replace('-', '_')}.py"
        script.write_text(patched((FOLDER / script.name).read_text(), diff))
        with contextlib.suppress(*survives), torchsan.watch(EXAMPLES[name].gpus) as findings:
            runpy.run_path(str(script), run_name="__main__")
        return findings

    return run


def patched(source, diff):
    for hunk in filter(None, diff.split("@@\n")):
        before, after = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        assert source.count(before) == 1, before
        source = source.replace(before, after)
    return source


def rule_and_cause(report):
    headline, *cause = report.splitlines()[:4]
    return headline.partition(":")[0], cause


@pytest.mark.parametrize("name", THREADS)
def test_the_demo_gives_the_finding(run, name):
    (shown,) = snippets(THREADS[name], "text")
    findings = run(name, survives=[Exception])
    assert len(findings) == 1 and rule_and_cause(str(findings)) == rule_and_cause(shown)


@pytest.mark.parametrize(("name", "diff"), CHANGES, ids=[name for name, _ in CHANGES])
def test_the_change_cures_it(run, name, diff, capsys):
    findings = run(name, diff)
    output = capsys.readouterr()
    assert (findings, findings.outcome) == ([], "clean") and "clean after" in output.err
    losses = list(map(float, re.findall(r"loss (\S+)", output.out)))
    assert name not in ("clamped-weights", "cpu-gpu-loss") or losses[-1] < losses[0]

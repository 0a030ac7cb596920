"""Verdicts, and how they read."""

import os
import pty
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from harness import command_line
from sample_verdicts import HOSTILE, verdict_with

from torchsan.findings import Edit, Finding, Label, Outcome, Problem, Severity, Verdict, merge_and_order
from torchsan.findings.rules.device import MIXED_OPERANDS, OUTPUT_LEFT_GPU
from torchsan.report.terminal import verdict_lines

SOURCE = "    z = torch.zeros(n)"
WARNING = Finding(
    OUTPUT_LEFT_GPU,
    "it left",
    Label("/code/flow.py", 9, "created here", SOURCE, 8, 22),
    "keep it",
    symptom=Label("/code/main.py", 120, "shows here", "flow(x)", 0, 7),
    trail=[Label("/code/flow.py", 12, "copied here", "    z[:] = x", 4, 8)],
    edits=[Edit("/code/flow.py", 9, 9, 9, 20, "x.new_zeros", SOURCE)],
    module="`blocks.0` (Coupling)",
    step=0,
    ranks=[0, 1, 2, 5],
)
ERROR = Finding(MIXED_OPERANDS, "they differ", None, "move it")
LIMIT = Problem(Outcome.UNSUPPORTED, "graphs", "do without")


def text_of(verdict):
    return "\n".join(line.plain for line in verdict_lines(verdict))


def test_layout():
    assert (
        text_of(Verdict([WARNING]))
        == """
warning[device/output-left-gpu]: it left
   --> /code/flow.py:9:9
    |
  9 |     z = torch.zeros(n)
    |         ^^^^^^^^^^^^^^ created here
...
 12 |     z[:] = x
    |     ---- copied here
    |
   ::: /code/main.py:120:1
    |
120 | flow(x)
    | ------- shows here
    |
    = note: in `blocks.0` (Coupling), step 0, ranks 0-2, 5 (rank 0 shown)
help: keep it
    |
  9 -     z = torch.zeros(n)
  9 +     z = x.new_zeros(n)
    |
    = help: `torchsan fix` can try this edit, and prove it by running again
    = help: for more, run `torchsan explain device/output-left-gpu`

torchsan: 1 warning"""
    )


def test_users_text_stays_text():
    label = Label("/a.py", 1, "here", "'漢\x1b[2J' + [bold]x", 10, 17)
    assert "1 | '漢\\x1b[2J' + [bold]x\n  |               ^^^^^^^ here" in text_of(
        Verdict([replace(ERROR, cause=label)])
    )


def test_no_part_of_a_report_carries_an_escape_code():
    text = text_of(verdict_with(HOSTILE))
    assert text.count("[red]\\x1b]0;x\\x07") > 10
    assert all(line.isprintable() for line in text.split("\n"))


@pytest.mark.parametrize(("env", "is_coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_on_a_terminal(env, is_coloured):
    controller, terminal = pty.openpty()
    run = Path(__file__).parent / "stored" / "run-format-1"
    with subprocess.Popen(command_line("report", run), stderr=terminal, env={**os.environ, "TERM": "xterm", **env}):
        shown = b""
        while b"1 error" not in shown:
            shown += os.read(controller, 4096)
    os.close(controller)
    os.close(terminal)
    assert (b"\x1b[" in shown) == is_coloured


def test_repeats_merge_and_errors_come_first():
    worse = replace(WARNING, raises=True, ranks=[7])
    note_first = merge_and_order([WARNING, ERROR])
    (merged,) = merge_and_order([WARNING, worse])
    assert note_first == [ERROR, WARNING]
    assert (merged.severity, merged.ranks) == (Severity.ERROR, [0, 1, 2, 5, 7])


@pytest.mark.parametrize(
    ("verdict", "fail_on", "outcome", "status"),
    [
        (Verdict(), Severity.WARNING, "clean", 0),
        (Verdict(has_failed=True), Severity.WARNING, "script-failed", 3),
        (Verdict(problems=[LIMIT], has_failed=True), Severity.WARNING, "unsupported", 4),
        (Verdict([WARNING], [LIMIT]), Severity.WARNING, "findings", 1),
        (Verdict([WARNING], [LIMIT]), Severity.ERROR, "findings", 4),
        (Verdict([ERROR], has_failed=True), None, "findings", 3),
        (Verdict([ERROR]), None, "findings", 0),
        (Verdict([ERROR], interrupted_by=signal.SIGINT), Severity.WARNING, "interrupted", 130),
    ],
)
def test_exit_status(verdict, fail_on, outcome, status):
    assert (verdict.outcome, verdict.exit_status(fail_on)) == (outcome, status)

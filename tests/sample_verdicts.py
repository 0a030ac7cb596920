"""Verdicts with every part that a report can show."""

from dataclasses import replace

from torchsan.findings import (
    Chart,
    Coverage,
    Divergence,
    Edit,
    FileChange,
    FileState,
    Finding,
    Label,
    Outcome,
    Problem,
    Series,
    Upload,
    Verdict,
)
from torchsan.findings.rules.device import MIXED_OPERANDS
from torchsan.findings.timeline import Lane, Moment, Timeline

HOSTILE = "</pre></title><img src=//x.invalid onerror=alert(1)>\"'&amp;{{7*7}}{0}[a](b)[red]\x1b]0;x\x07\u202e\udcff"


def verdict_with(text):
    """The text stands wherever a user's could."""
    label = Label(f"/code/{text}.py", 3, f"{text} on cuda:0", f"x = {text}", 4, 9)
    chart = Chart(text, text, [text, "b", "c"], [Series(text, [1.0, 100.0, None])], is_logarithmic=True)
    moments = [Moment("landmark", text, text)]
    finding = Finding(
        MIXED_OPERANDS,
        text,
        label,
        text,
        symptom=replace(label, line=9, text=f"`{text}` on the cpu"),
        notes=[text],
        edits=[Edit(label.file, 3, 1, 3, 2, text, text), Edit(f"/other/{text}.py", 1, 1, 2, 1, text, f"{text}\nb")],
        module=text,
        charts=[chart],
        remedy=text,
        divergence=Divergence(text, text, None, text),
        timeline=Timeline(moments, [Lane([0], moments), Lane([1], moments)]),
    )
    return Verdict(
        [finding, replace(finding, cause=None, symptom=None)],
        [Problem(Outcome.UNSUPPORTED, text, text, label)],
        [FileChange(text, True, text, text, state, text, text) for state in FileState],
        [Upload(text, text)],
        charts=[chart],
        suppressed=[finding],
        coverage=Coverage(virtual_gpus=2, families=["device"]),
        remarks=[text],
        command=text,
        root="/code",
    )

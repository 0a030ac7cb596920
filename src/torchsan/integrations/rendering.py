"""A verdict's findings and problems as plain text."""

from torchsan.findings import Verdict
from torchsan.report.terminal import verdict_lines


def as_text(verdict: Verdict) -> str:
    *lines, _summary = verdict_lines(Verdict(verdict.findings, verdict.problems))
    return "\n".join(line.plain for line in lines).strip()

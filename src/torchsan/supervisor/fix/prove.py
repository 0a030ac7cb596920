"""Decide from two runs whether the edits between them did their job."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torchsan.findings import Edit, Finding, Severity, Verdict


class Objection(NamedTuple):
    reason: str
    finding: Finding | None = None
    """What stands in the way, if it is a finding. Its own edit may complete the repair."""


def faults_in(verdict: Verdict) -> list[Finding]:
    return [finding for finding in verdict.findings if finding.severity != Severity.NOTE]


def objection(target: Finding, before: Verdict, after: Verdict, edits: Sequence[Sequence[Edit]]) -> Objection | None:
    """Say why the edits, made in this order, are no proved repair of the target. None if they are one."""
    if problems := [problem for problem in after.problems if problem.message not in _problems_of(before)]:
        return Objection(f"with its edit, {problems[0].message}")
    known = {identity_after(finding, edits) for finding in (*before.findings, *before.suppressed)}
    for finding in (*faults_in(after), *after.suppressed):
        if finding.identity == identity_after(target, edits):
            return Objection("it is still there after its edit", finding)
        # A run that was cut short may have hidden an error. One that reached its end has not.
        was_hidden = (finding.step or 0) >= (target.step or 0) and (before.has_failed or not finding.raises)
        if finding.identity not in known and not was_hidden:
            return Objection(f"its edit leads to {finding.rule.id}", finding)
    if after.steps < before.steps or (after.has_failed and not before.has_failed):
        return Objection("with its edit, the run ends earlier")
    is_explained = any(finding.severity == Severity.ERROR for finding in after.findings)
    if after.has_failed and after.steps == before.steps and not is_explained:
        return Objection("with its edit, the run still fails in the same step, for a reason that no rule explains")
    return None


def identity_after(finding: Finding, edits: Sequence[Sequence[Edit]]) -> tuple[object, ...]:
    """Return the identity that the finding would have once the edits have moved its line."""
    if (label := finding.cause or finding.symptom) is None:
        return finding.identity
    for together in edits:
        start = label.line, label.start + 1
        above = [e for e in together if e.file == label.file and (e.end_line, e.end_column) <= start]
        label = replace(label, line=label.line + sum(e.replacement.count("\n") - (e.end_line - e.line) for e in above))
    return replace(finding, cause=label).identity


def _problems_of(verdict: Verdict) -> list[str]:
    return [problem.message for problem in verdict.problems]

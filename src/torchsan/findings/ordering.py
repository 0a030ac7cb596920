"""Merge the repeats of each fault, and put the finding to fix first at the top."""

from collections.abc import Iterable
from dataclasses import replace

from torchsan.findings.finding import Finding
from torchsan.findings.rule import Severity

UNEXPLAINED_NAN, UNINITIALISED = "numeric/unexplained", "numeric/uninitialised"
EXPLAINED_BY = {
    "training/no-loss-scale": {"numeric"},
    "training/not-optimized": {"device", "dataparallel", "replica"},
    "training/nothing-loaded": {"training/nothing-saved"},
    "training/discarded-result": {"training/cut-graph"},
    "training/idle-steps": {"replica", "training/cut-graph", "training/schedule-without-effect"},
    "training/rate-too-large": {"numeric", "training/constant-data", "training/gradients-not-cleared"},
    "training/ignores-input": {"training/rate-too-large", "numeric", "training/constant-data"},
    "training/zero-gradient": {
        "training/wrong-target",
        "numeric",
        "training/constant-data",
        "training/ignores-input",
        "training/gradients-underflow",
    },
}
"""A rule's findings are left out where one of these families or rules has a warning or an error."""


def merge_and_order(findings: Iterable[Finding]) -> list[Finding]:
    """Merge repeats and sort by severity. Within a severity, the given order is kept."""
    repeats: dict[tuple[object, ...], list[Finding]] = {}
    for finding in findings:
        repeats.setdefault(finding.identity, []).append(finding)
    merged = list(map(_merge, repeats.values()))
    if garbage := [finding for finding in merged if finding.rule.id == UNINITIALISED]:  # It explains any bad value.
        merged = garbage + [finding for finding in merged if finding.rule.family != "numeric"]
    # A NaN spreads to all ranks, and only the rank where it began can explain it.
    numeric = {f.rule.id for f in merged if f.rule.family == "numeric" and f.severity == Severity.ERROR}
    if numeric - {UNEXPLAINED_NAN}:
        merged = [finding for finding in merged if finding.rule.id != UNEXPLAINED_NAN]
    # What training lacks is often the effect of another family's fault. Of it and a runaway scale, the earlier leads.
    causes = {_place(finding) for finding in merged if finding.rule.family not in ("training", "numeric")}
    merged = [finding for finding in merged if finding.rule.family != "training" or _place(finding) not in causes]
    rules = {name for f in merged if f.severity != Severity.NOTE for name in (f.rule.id, f.rule.family)}
    merged = [finding for finding in merged if rules.isdisjoint(EXPLAINED_BY.get(finding.rule.id, ()))]
    last = ("training", "numeric") if any(finding.rule.family == "training" for finding in merged) else ()
    merged.sort(key=lambda f: (-f.severity.weight, f.severity != Severity.ERROR and f.rule.family in last))
    return sorted(merged, key=lambda finding: not _is_behind(finding, merged[0]))


def _is_behind(finding: Finding, first: Finding) -> bool:
    """Whether the first finding shows at the line that uses a stale cache, whose values are then its cause."""
    if finding.rule.id != "training/ignores-input" or not (finding.symptom and first.symptom):
        return False
    return (finding.symptom.file, finding.symptom.line) == (first.symptom.file, first.symptom.line)


def _place(finding: Finding) -> object:
    return (finding.cause.file, finding.cause.line) if finding.cause else id(finding)


def _merge(repeats: list[Finding]) -> Finding:
    gravest = min(repeats, key=lambda finding: (-finding.severity.weight, finding.ranks))
    return replace(gravest, ranks=sorted({rank for finding in repeats for rank in finding.ranks}))

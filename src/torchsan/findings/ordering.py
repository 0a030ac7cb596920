"""Merge the repeats of each fault, and put the finding to fix first at the top."""

from collections.abc import Iterable
from dataclasses import replace

from torchsan.findings.finding import Finding
from torchsan.findings.rule import Severity

UNEXPLAINED_NAN, UNINITIALISED = "numeric/unexplained", "numeric/uninitialised"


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
    return sorted(merged, key=lambda finding: -finding.severity.weight)


def _merge(repeats: list[Finding]) -> Finding:
    gravest = min(repeats, key=lambda finding: (-finding.severity.weight, finding.ranks))
    return replace(gravest, ranks=sorted({rank for finding in repeats for rank in finding.ranks}))

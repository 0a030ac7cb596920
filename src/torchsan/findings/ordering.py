"""One fault is one finding, and the one to fix first comes first."""

from collections.abc import Iterable
from dataclasses import replace

from torchsan.findings.finding import Finding


def merge_and_order(findings: Iterable[Finding]) -> list[Finding]:
    """Takes findings in the order in which they happened, which is kept within a severity."""
    repeats: dict[tuple[object, ...], list[Finding]] = {}
    for finding in findings:
        repeats.setdefault(finding.identity, []).append(finding)
    return sorted(map(_merge, repeats.values()), key=lambda finding: -finding.severity.weight)


def _merge(repeats: list[Finding]) -> Finding:
    gravest = min(repeats, key=lambda finding: (-finding.severity.weight, finding.ranks))
    return replace(gravest, ranks=sorted({rank for finding in repeats for rank in finding.ranks}))

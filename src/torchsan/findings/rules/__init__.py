"""The rule catalogue: the single source of `torchsan explain` and docs/rules.md. An id never changes."""

from torchsan.findings.rule import Rule
from torchsan.findings.rules import collective, dataparallel, device, divergence, numeric, portability, replica

CATALOGUE: dict[str, Rule] = {
    rule.id: rule
    for family in (device, dataparallel, collective, replica, numeric, portability, divergence)
    for rule in vars(family).values()
    if isinstance(rule, Rule)
}

__all__ = ["CATALOGUE", "collective", "dataparallel", "device", "divergence", "numeric", "portability", "replica"]

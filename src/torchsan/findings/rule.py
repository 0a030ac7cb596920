"""A rule's entry in the catalogue."""

from dataclasses import dataclass
from enum import StrEnum


class Severity(StrEnum):
    NOTE = "note"
    WARNING = "warning"
    ERROR = "error"

    @property
    def weight(self) -> int:
        return list(Severity).index(self)


@dataclass(frozen=True)
class Rule:
    id: str
    severity: Severity
    """The severity where the fault is silent. Whatever raises on real GPUs is an error."""
    title: str
    why: str
    wrong: str
    right: str

    @property
    def family(self) -> str:
        return self.id.partition("/")[0]

"""How a function becomes a check."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from torchsan.findings import Finding
from torchsan.probe.core import When

F = TypeVar("F", bound=Callable[..., Finding | None])


class Check(NamedTuple):
    function: Callable[..., Finding | None]
    kinds: tuple[type, ...]
    when: When = When.ALWAYS
    owner: type | None = None
    """For a method: the class, of which each episode has one instance."""


def on(*kinds: type, when: When = When.ALWAYS) -> Callable[[F], F]:
    """Mark a function or a method as a check of these events."""

    def mark(function: F) -> F:
        vars(function)["check"] = Check(function, kinds, when)
        return function

    return mark


def checks_of(*owners: object) -> list[Check]:
    """From functions, from modules, and from classes for checks that remember something. Each counts once."""
    checks: dict[object, Check] = {}
    for owner in owners:
        for member in owner, *(getattr(owner, name, None) for name in dir(owner)):
            if isinstance(check := getattr(member, "check", None), Check):
                checks.setdefault(member, check._replace(owner=owner if isinstance(owner, type) else None))
    return list(checks.values())

"""How a function becomes a check."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torchsan.findings import Finding

F = TypeVar("F", bound=Callable[..., Finding | None])


class Check(NamedTuple):
    kinds: tuple[type, ...]
    function: Callable[[Any], Finding | None]


def on(*kinds: type) -> Callable[[F], F]:
    """Mark a function or a method as a check of these happenings."""

    def mark(function: F) -> F:
        vars(function)["checked_kinds"] = kinds
        return function

    return mark


def checks_of(*owners: object) -> list[Check]:
    """From functions, from modules, and from objects for checks that remember something. Each counts once."""
    members: dict[Any, None] = {}
    for owner in owners:
        candidates = [owner, *(getattr(owner, name) for name in dir(owner))]
        members.update(dict.fromkeys(member for member in candidates if hasattr(member, "checked_kinds")))
    return [Check(member.checked_kinds, member) for member in members]

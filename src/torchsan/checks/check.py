"""How a function becomes a check, and how a family says that it has had something to look at."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from torchsan.findings import Finding
from torchsan.probe.core import When
from torchsan.probe.patches import Patches

F = TypeVar("F", bound=Callable[..., Finding | None])


class Check(NamedTuple):
    function: Callable[..., Finding | None]
    kinds: tuple[type, ...]
    when: When
    before: tuple[str, ...]
    owner: type | None = None
    """For a method: the class, of which each episode has one instance."""

    @property
    def module(self) -> str:
        """The check's module within this package, such as "device.mixed_operands"."""
        return self.function.__module__.removeprefix("torchsan.checks.")

    @property
    def family(self) -> str:
        return self.module.partition(".")[0]


class Observer(NamedTuple):
    """Machinery that publishes these events, and starts only if something listens to one of them."""

    install: Callable[[Patches], object]
    kinds: tuple[type, ...]


class Covered(NamedTuple):
    """A family's `COVERED`: its checks have had something to look at once one of these events meets the condition."""

    kinds: tuple[type, ...]
    condition: Callable[[], object] = lambda: True


def on(*kinds: type, when: When = When.ALWAYS, before: str = "") -> Callable[[F], F]:
    """Mark a function or a method as a check of these events.

    An error gets the finding of the first check that has one. `before` names the modules, with spaces between, whose
    checks of the same error are less specific.
    """

    def mark(function: F) -> F:
        vars(function)["check"] = Check(function, kinds, when, tuple(before.split()))
        return function

    return mark


def checks_of(owner: object) -> list[Check]:
    """Return the checks in a marked function, or in a class with marked methods."""
    if isinstance(owner, type):
        return [check._replace(owner=owner) for method in vars(owner).values() for check in checks_of(method)]
    return [check] if isinstance(check := getattr(owner, "check", None), Check) else []

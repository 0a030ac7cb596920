"""Patches that are made anew for each episode, beneath whatever others have put on top of them meanwhile."""

from collections.abc import Callable
from typing import Any

from torchsan.probe.patches import Patches


class RenewablePatches(Patches):
    def __init__(self) -> None:
        super().__init__()
        self._made: dict[tuple[Any, str], Any] = {}

    def set(self, owner: Any, **values: Any) -> None:
        super().set(owner, **values)
        self._made.update({(owner, name): value for name, value in values.items()})

    def renew(self, install: Callable[[Patches], object]) -> None:
        """Undo and install again. Other wrappers, mocks and imports hold the first functions, so those stay."""
        first, self._made = self._made, {}
        on_top = {(owner, name): vars(owner).get(name) for owner, name in first}
        self.undo()
        install(self)
        for key in first.keys() & self._made.keys():
            if on_top[key] is not None and _take_over(first[key], self._made[key]):
                self._made[key] = first[key]
                setattr(*key, on_top[key])


def _take_over(old: Any, new: Any) -> bool:
    """Make a function work as a later closure of the same code does. Forwarding would cost a frame in every call."""
    old, new = (getattr(function, "__func__", function) for function in (old, new))
    if not hasattr(old, "__code__") or old.__code__ != getattr(new, "__code__", None):
        return False
    for cell, later in zip(old.__closure__ or (), new.__closure__ or (), strict=True):
        cell.cell_contents = later.cell_contents
    return True

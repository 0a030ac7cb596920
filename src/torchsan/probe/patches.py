"""Every change that torchsan makes to a process goes through here, so that all can be undone."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, ClassMethodDescriptorType, ModuleType
from typing import Any, Self

from torchsan.compat.internals import script_as
from torchsan.imports import AfterImport
from torchsan.probe.guard import guarded

ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self.changed: list[tuple[Any, str]] = []
        """The owner and name of each attribute that is replaced or added."""
        self._surround = guarded

    def unguarded(self) -> Self:
        """Return these same patches, for wrappers that emulate. Their errors come out, and they are compiled too."""
        twin = copy.copy(self)
        twin._surround = _unguarded  # noqa: SLF001
        return twin

    def set(self, owner: Any, **values: Any) -> None:
        """Replace attributes. A missing one raises, since torch may have renamed it."""
        for name in values:
            if not hasattr(owner, name):
                raise AttributeError(f"cannot replace `{name}`: `{name_of(owner)}` has no such attribute")
        self.add(owner, **values)

    def add(self, owner: Any, **values: Any) -> None:
        """Set attributes that may be missing: our own, and those of only some builds or releases of torch."""
        for name, value in values.items():
            previous = vars(owner).get(name, ABSENT)
            _put(owner, name, value)
            self.on_undo(functools.partial(_put, owner, name, previous))
            self.changed.append((owner, name))

    def replace(self, owner: Any, **functions: Callable[..., Any]) -> None:
        """Replace functions by others, which take over their names and docstrings."""
        for name, function in functions.items():
            self.set(owner, **{name: functools.update_wrapper(function, getattr(owner, name))})

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Replace a function by `around`, which gets the original as its first argument.

        If `around` fails, the error is reported, and the caller gets what the original gives.
        """
        declared = inspect.getattr_static(owner, name, None)
        is_classmethod = isinstance(declared, classmethod | ClassMethodDescriptorType)
        original = getattr(declared, "__func__", declared) if is_classmethod else getattr(owner, name)
        replacement: Any = functools.update_wrapper(self._surround(around, original), original)
        # The compiler and profilers tell functions apart by their code.
        replacement.__code__ = replacement.__code__.replace(co_name=name)
        if isinstance(owner, ModuleType):  # So that pickle finds it again.
            replacement.__module__, replacement.__qualname__ = owner.__name__, name
            if isinstance(original, BuiltinFunctionType):
                script_as(replacement, original)
            else:  # TorchScript cannot compile our wrapper.
                vars(replacement).setdefault("__prepare_scriptable__", lambda: original)
        self.set(owner, **{name: classmethod(replacement) if is_classmethod else replacement})

    def after_import(self, actions: dict[str, Callable[[ModuleType], None]]) -> None:
        """Call each action with the module of its name, now or once that has been imported."""
        finder = AfterImport(actions)
        finder.install()
        self.on_undo(lambda: sys.meta_path.remove(finder))

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        self.changed.clear()
        while self._undo:
            self._undo.pop()()


def name_of(owner: Any) -> str:
    """Return the dotted name of a module, of a class, or of an instance's class."""
    if isinstance(owner, ModuleType):
        return owner.__name__
    kind = owner if isinstance(owner, type) else type(owner)
    return f"{kind.__module__}.{kind.__qualname__}"


def _unguarded(around: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return around(function, *args, **kwargs)

    return replacement


def _put(owner: Any, name: str, value: Any) -> None:
    if value is ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)

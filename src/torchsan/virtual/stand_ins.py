"""Classes that pass for C types, which cannot be patched."""

from collections.abc import Callable
from typing import Any


def stand_in(real: Any, construct: Callable[..., Any], is_instance: Callable[[Any], bool] | None = None) -> type:
    class Meta(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return construct(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return is_instance(instance) if is_instance else isinstance(instance, real)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return subclass is cls or issubclass(subclass, real)

        def __getattr__(cls, name: str) -> Any:
            return getattr(real, name)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is real

        def __hash__(cls) -> int:
            return hash(real)

    return Meta(real.__name__, (), {"__module__": real.__module__, "__doc__": real.__doc__})


class Getter(property):
    """A property that passes for the C descriptor that it replaces, which the compiler inspects on import."""

    def __init__(self, real: Any, *accessors: Any) -> None:
        super().__init__(*accessors)
        self.__objclass__, self.__name__ = real.__objclass__, real.__name__
        # A subclass's `__torch_function__` is handed this, and may have filed the real one's before we came.
        vars(self)["__get__"] = real.__get__


def nothing(*args: Any, **kwargs: Any) -> None:
    """Do nothing, in the place of a call that has no effect on virtual GPUs."""

"""Where a tensor's memory is, and which line put it there.

An origin lives on the storage, so views share it. An operator hands its operands' most telling origin on to its
results, by reference. That is how a stray is followed back to its source without a stack walk per operator.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from torchsan.compat import torch_2_9
from torchsan.compat.internals import TensorBase, contents_of, is_transformed, no_torch_function, parts_of
from torchsan.probe import core
from torchsan.probe.code.frames import Site, Stack
from torchsan.probe.patches import Patches

CPU = -1
"""Devices are indices, as in `Tensor.get_device()`."""
ANYWHERE = -2
"""The place of what C++ creates "on the device of x". To C++ every device is the CPU, so we cannot tell which."""

PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
NOTEWORTHY = 1 << 60
MOST_COPIES = 8
_storage_of = TensorBase.untyped_storage
_serial = itertools.count(1)


class How(Enum):
    UNKNOWN = auto()
    CREATED = auto()
    MOVED = auto()
    LOADED = auto()
    BATCH = auto()
    GATHERED = auto()


class Attribute(NamedTuple):
    owner: type
    name: str
    site: Site
    is_new: bool = False
    """The module had no attribute of this name before."""


class Write(NamedTuple):
    """A copy from a GPU into CPU memory."""

    stack: Stack
    source: int


class Origin:
    # Read for every operand of every operator.
    place: int
    weight: int
    """The heaviest of an operator's operands names its results: the noteworthy, then the most recent."""
    derived: "Origin"
    """This origin, for what is computed from the tensor."""
    was_used = False

    function = ""
    is_direct = False
    """The user's own code called `function`."""
    names_device = False
    device_names: Sequence[Any] = ()
    """For a CPU tensor that the user's line made with no device: the `DeviceName`s that it could have given."""
    is_pinned = False
    was_scalar = False
    """Gathered from replicas that each returned a 0-dim tensor."""
    token: object = None
    """Dies with the last tensor that has this origin, or one derived from it."""
    attribute: Attribute | None = None
    write: Write | None = None
    copies: tuple["Origin", ...] = ()
    """Where the user's code sent copies of it."""
    made: Stack = ()
    """For a tensor that was moved: where it came into being."""

    def __init__(self, place: int, how: How, stack: Stack = (), **details: Any) -> None:
        self.place = place
        self.device = place
        """What the tensor says when asked. Only for ANYWHERE does it differ from `place`, and is then a guess."""
        self.how = how
        self.stack = stack
        self.weight = next(_serial) if stack else 0
        self.is_derived = False
        vars(self).update(details)
        self._derive()

    def _derive(self) -> None:
        derived = object.__new__(_Derived)
        vars(derived).update(vars(self), is_derived=True, is_pinned=False)
        vars(derived).pop("derived", None)
        self.derived = derived

    def but(self, **details: Any) -> "Origin":
        """Return a changed copy, since other tensors may share this origin."""
        changed = object.__new__(Origin)
        vars(changed).update(vars(self), **details)
        changed._derive()
        return changed

    def noted(self, **details: Any) -> "Origin":
        return self.but(weight=NOTEWORTHY + next(_serial), **details)

    def copied_to(self, target: "Origin") -> "Origin":
        others = (other for other in self.copies[-MOST_COPIES:] if other.site != target.site)
        return self.but(copies=(*others, target), weight=max(self.weight, next(_serial)))

    @property
    def site(self) -> Site | None:
        return self.stack[0] if self.stack else None

    def shares_source_with(self, other: "Origin") -> bool:
        return bool(self.stack) and self.stack is other.stack


class _Derived(Origin):
    @property
    def derived(self) -> Origin:  # type: ignore[override]
        """Return itself. An attribute would be a reference cycle, for every tensor created or moved."""
        return self


UNKNOWN = Origin(CPU, How.UNKNOWN)
"""The origin of memory that nothing has stamped, which is the host's."""
OPAQUE = Origin(ANYWHERE, How.UNKNOWN, device=CPU)
"""The origin of a tensor that does not show its memory, such as a batched gradient."""


def install(patches: Patches) -> None:
    # A storage keeps its Python object, and so its attributes, for as long as it lives.
    patches.add(torch.UntypedStorage, _origin=UNKNOWN)
    if torch_2_9.IS_INSTALLED:
        patches.add(torch.UntypedStorage, __setattr__=torch_2_9.set_for_good)


def origin_of(tensor: torch.Tensor) -> Origin:
    if type(tensor) in PLAIN_TYPES:
        try:
            origin: Origin = tensor.untyped_storage()._origin  # type: ignore[attr-defined]
        except RuntimeError:
            pass
        else:  # `torch.func.functionalize` gives its wrappers a storage that holds nothing.
            return origin_of(parts_of(tensor)[0]) if origin is UNKNOWN and is_transformed(tensor) else origin
    return next((storage._origin for storage in storages_of(tensor)), OPAQUE)


def origin_of_storage(storage: Any) -> Origin:
    return storage._origin  # type: ignore[no-any-return]


def common_place(tensors: Iterable[Any]) -> int | None:
    """Return the place of all the tensors, or None unless they are plain memory in one. This runs in every step."""
    try:
        with no_torch_function():
            places = {storage._origin.place for storage in map(_storage_of, tensors)}
    except (RuntimeError, TypeError):
        return None
    return places.pop() if len(places) == 1 else None


def set_origin(tensor: torch.Tensor, origin: Origin) -> None:
    for storage in storages_of(tensor):
        stamp(storage, origin)


def stamp(storage: Any, origin: Origin) -> None:
    """Give a storage its origin, and tell the virtual GPUs' allocator if that is counting."""
    storage._origin = origin
    if on_stamp := core.current.on_stamp:
        on_stamp(storage)


def storages_of(tensor: torch.Tensor) -> Iterator[Any]:
    """Yield a tensor's storages: several for a sparse tensor or a wrapper. The first decides its origin."""
    parts = [] if type(tensor) in PLAIN_TYPES else contents_of(tensor)[:1]
    if not parts:
        try:
            with no_torch_function():
                storage = TensorBase.untyped_storage(tensor)
        except RuntimeError:
            parts = parts_of(tensor)
        else:
            yield storage
    for part in parts:
        yield from storages_of(part)


def storage_of(tensor: torch.Tensor) -> Any:
    """Return a tensor's storage, or None if it is not plain memory."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    try:
        return TensorBase.untyped_storage(tensor)
    except RuntimeError:
        return None

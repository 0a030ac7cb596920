"""Note where data enters torch, and where NumPy made a NaN or an infinity before that."""

import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsan.compat.internals import no_torch_function
from torchsan.numeric.measure import Extent
from torchsan.probe import core
from torchsan.probe.code.frames import Owner, Site, owner_of, site_of
from torchsan.probe.guard import contained
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.facts import facts_of
from torchsan.probe.tensors.origins import storage_of

MOST_ERRORS = 8
NEED_AN_INFINITY = ("subtract", "add", "multiply", "reduce", "matmul", "dot")


class NumpyError(NamedTuple):
    site: Site
    message: str


NumpyErrors = tuple[NumpyError, ...]
"""Oldest first."""


class Entry(NamedTuple):
    site: Site | None
    errors: NumpyErrors


class _Errors:
    outlives_fork = True  # A DataLoader's worker serves the data that its parent prepared.
    recent: NumpyErrors = ()
    """The errors since the last batch or step."""
    in_setup: NumpyErrors | None = None


class _NumpyLog:
    """Records NumPy's floating-point errors, and issues their warnings. A filter would hide a warning from us."""

    def write(self, line: str) -> None:
        message = line.removeprefix("Warning: ").strip()
        _note_error(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


@contained
def _note_error(message: str) -> None:
    if "cast" not in message and (site := _users_site()):
        errors, error = core.of_episode(_Errors), NumpyError(site, message)
        errors.recent = (*(other for other in errors.recent[-MOST_ERRORS:] if other != error), error)


def clear_recent_errors() -> None:
    errors = core.of_episode(_Errors)
    if errors.in_setup is None:
        errors.in_setup = errors.recent
    errors.recent = ()


def numpy_error_behind(tensor: Tensor, made: Extent) -> NumpyError | None:
    """Return the latest NumPy error that can make such a value. NumPy does not say which array it hit."""
    entry = entry_of(tensor)
    wants_nan = made.has_nan
    found = None
    for error in reversed(entry.errors if entry else _latest_errors()):
        if error.message.startswith("invalid") == wants_nan:
            found = error
            if not wants_nan or not error.message.endswith(NEED_AN_INFINITY):
                break
            wants_nan = False
    return found


def _latest_errors() -> NumpyErrors:
    errors = core.of_episode(_Errors)
    return errors.recent or errors.in_setup or ()


def note_if_from_outside(result: Any, sources: Any) -> bool:
    if not isinstance(result, Tensor) or (sources and isinstance(sources[0], Tensor)):
        return False
    with no_torch_function():
        if (storage := storage_of(result)) is not None:
            facts_of(storage).entry = Entry(site_of(sys._getframe()), _latest_errors())
    return True


def entry_of(tensor: Tensor) -> Entry | None:
    entry: Entry | None = facts_of(storage_of(tensor)).entry
    return entry


def _users_site() -> Site | None:
    site = site_of(sys._getframe())
    return site if site and owner_of(site.code.co_filename) is Owner.USER else None


def _from_numpy(original: Callable[..., Tensor], array: Any) -> Tensor:
    tensor = original(array)
    note_if_from_outside(tensor, ())
    return tensor


def install(patches: Patches) -> None:
    patches.wrap(torch, "from_numpy", _from_numpy)
    numpy = sys.modules.get("numpy")  # torch has imported it, if it is there.
    if numpy is None or numpy.geterrcall() is not None:
        return

    def hand_back() -> None:
        if isinstance(numpy.geterrcall(), _NumpyLog):
            numpy.seterr(**{kind: "warn" for kind, action in numpy.geterr().items() if action == "log"})
            set_handler(None)

    def set_users_handler(original: Callable[..., Any], handler: Any) -> Any:
        hand_back()
        return original(handler)

    set_handler = numpy.seterrcall
    set_handler(_NumpyLog())
    numpy.seterr(**{kind: "log" for kind, action in numpy.geterr().items() if action == "warn" and kind != "under"})
    patches.wrap(numpy, "seterrcall", set_users_handler)
    patches.on_undo(hand_back)

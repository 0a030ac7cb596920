"""Where data enters torch, and where NumPy made a NaN or an infinity before that."""

import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsan.compat.internals import no_torch_function
from torchsan.numeric.tape import site_of, storage_of
from torchsan.probe.frames import Owner, Site, owner_of
from torchsan.probe.patches import Patches


class NumpyError(NamedTuple):
    site: Site
    message: str


class Entry(NamedTuple):
    site: Site | None
    error: NumpyError | None


class _NumpyLog:
    """Stands in for NumPy's warnings, and issues them. A filter, or a repeat, would hide the warning itself from us."""

    recent: NumpyError | None = None
    """The first since the last batch or step. Later ones mostly follow from it."""
    in_setup: NumpyError | None = None
    is_past_setup = False

    def write(self, line: str) -> None:
        message = line.removeprefix("Warning: ").strip()
        if self.recent is None and "cast" not in message and (site := _users_site()):
            self.recent = NumpyError(site, message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


_log = _NumpyLog()


def start_afresh() -> None:
    if not _log.is_past_setup:
        _log.in_setup, _log.is_past_setup = _log.recent, True
    _log.recent = None


def latest_numpy_error() -> NumpyError | None:
    return _log.recent or _log.in_setup


def note_if_from_outside(result: Any, sources: Any) -> bool:
    if not isinstance(result, Tensor) or (sources and isinstance(sources[0], Tensor)):
        return False
    with no_torch_function():
        if (storage := storage_of(result)) is not None:
            storage._entry = Entry(site_of(sys._getframe()), latest_numpy_error())
    return True


def entry_of(tensor: Tensor) -> Entry | None:
    return getattr(storage_of(tensor), "_entry", None)


def _users_site() -> Site | None:
    site = site_of(sys._getframe())
    return site if site and owner_of(site.code.co_filename) is Owner.USER else None


def _from_numpy(original: Callable[..., Tensor], array: Any) -> Tensor:
    tensor = original(array)
    if not torch.compiler.is_dynamo_compiling():
        note_if_from_outside(tensor, ())
    return tensor


def install(patches: Patches) -> None:
    patches.wrap(torch, "from_numpy", _from_numpy)
    patches.on_undo(vars(_log).clear)
    numpy = sys.modules.get("numpy")  # torch has imported it, if it is there.
    if numpy is None or numpy.geterrcall() is not None:
        return

    def hand_back() -> None:
        if numpy.geterrcall() is _log:
            numpy.seterr(**{kind: "warn" for kind, action in numpy.geterr().items() if action == "log"})
            set_handler(None)

    def set_users_handler(original: Callable[..., Any], handler: Any) -> Any:
        hand_back()
        return original(handler)

    set_handler = numpy.seterrcall
    set_handler(_log)
    numpy.seterr(**{kind: "log" for kind, action in numpy.geterr().items() if action == "warn" and kind != "under"})
    patches.wrap(numpy, "seterrcall", set_users_handler)
    patches.on_undo(hand_back)

"""Record which of the user's lines last changed each parameter in place."""

import os
import sys
from dataclasses import dataclass
from types import FrameType

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from torchsan.probe import core
from torchsan.probe.code.frames import USER, Owner, Site, owner_of, site_of

TORCH_WRAPPERS = (os.path.join("torch", "_tensor.py"), os.path.join("torch", "nn", "init.py"))


@dataclass
class WeightEdit:
    site: Site
    function: str
    first_step: int
    last_step: int


class _Writes:
    def __init__(self) -> None:
        self.edits, self.loads = WeakIdKeyDictionary(), WeakIdKeyDictionary()


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def note(weight: Tensor, function: str) -> bool:
    """Record a write to a weight. Return whether the user's own code made it."""
    site, step, writes = _users_call(), core.step_number(), core.of_episode(_Writes)
    if site is None:
        if function == "copy_":  # Loaded: the edit is gone.
            writes.edits.pop(weight, None)
            writes.loads[weight] = site_of(sys._getframe())
        return False
    edit = writes.edits.get(weight)
    if edit and (edit.site.code, edit.site.line) == (site.code, site.line):
        edit.site, edit.function, edit.last_step = site, function, step
    else:
        writes.edits[weight] = WeightEdit(site, function, step, step)
    return True


def edit_of(weight: Tensor) -> WeightEdit | None:
    edit: WeightEdit | None = core.of_episode(_Writes).edits.get(weight)
    return edit


def edited() -> list[Tensor]:
    return list(core.of_episode(_Writes).edits)


def load_of(weight: Tensor) -> Site | None:
    site: Site | None = core.of_episode(_Writes).loads.get(weight)
    return site


def forget() -> None:
    core.current.episode.state.pop(_Writes, None)


def _users_call() -> Site | None:
    """Return the site that has called the function mode, if it is the user's. The first frames are the tape's."""
    frame: FrameType | None = sys._getframe(4)
    while frame is not None:  # Runs for each write to a weight, hence no generator.
        if (owner := owner_of(file := frame.f_code.co_filename)) is USER:
            return Site(frame.f_code, frame.f_lasti)
        if owner is not Owner.TORCHSAN and not file.endswith(TORCH_WRAPPERS):
            return None
        frame = frame.f_back
    return None

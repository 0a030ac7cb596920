"""Record which of the user's lines last changed each parameter in place."""

import os
import sys
from typing import NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from torchsan.probe import core
from torchsan.probe.code.frames import Owner, Site, outward, owner_of, site_of

TORCH_WRAPPERS = (os.path.join("torch", "_tensor.py"), os.path.join("torch", "nn", "init.py"))


class WeightEdit(NamedTuple):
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
    site, step = _users_call(), core.step_number()
    if site is None:
        if function == "copy_":  # Loaded: the edit is gone.
            core.of_episode(_Writes).edits.pop(weight, None)
            core.of_episode(_Writes).loads[weight] = site_of(sys._getframe())
        return False
    earlier = edit_of(weight)
    is_repeat = earlier is not None and (earlier.site.code, earlier.site.line) == (site.code, site.line)
    core.of_episode(_Writes).edits[weight] = WeightEdit(
        site, function, earlier.first_step if earlier and is_repeat else step, step
    )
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
    for frame in outward(sys._getframe()):
        file = frame.f_code.co_filename
        if owner_of(file) is not Owner.TORCHSAN and not file.endswith(TORCH_WRAPPERS):
            return Site(frame.f_code, frame.f_lasti) if owner_of(file) is Owner.USER else None
    return None

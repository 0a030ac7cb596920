"""The step, the phase and the user's line of each op."""

import functools
import sys
import threading
from types import FrameType

import torch
from torch.utils.data import get_worker_info

from torchsan.compat.interception import running_node_number
from torchsan.compat.internals import ENGINE_CODE
from torchsan.compat.modes import next_node_number
from torchsan.diff.reference.op_call import OpCall
from torchsan.probe.code.frames import Owner, Site, owner_of, user_stack
from torchsan.probe.loop import progress
from torchsan.recordings import Phase

NODES_KEPT = 1 << 16


class Thread(threading.local):
    is_busy = False
    """Whether a kernel or torchsan itself is at work, and not the script."""
    next_node = 0

    @functools.cached_property
    def is_main(self) -> bool:
        """Whether this is the main thread, or the thread of a GPU's backward pass, for which the main one waits."""
        return threading.current_thread() is threading.main_thread() or running_node_number() is not None


class OpLocator:
    def __init__(self) -> None:
        self.step = 0
        self.stage = Phase.INIT
        """Where the training loop stands. It is `backward` from then until the next update or forward pass."""
        self.has_optimizer = self.has_differentiated = False
        self.thread = Thread()
        self._node_sites: list[Site | None] = [None] * NODES_KEPT

    @property
    def is_loading(self) -> bool:
        return progress.thread.is_loading or get_worker_info() is not None

    def is_forward(self, case: OpCall) -> bool:
        """Whether an op outside any module is part of a forward pass."""
        is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in case.tensors())
        return is_tracked and running_node_number() is None and not self.is_loading

    def locate(self, case: OpCall) -> tuple[Phase, Site | None]:
        if (node := running_node_number()) is not None:
            self.stage = Phase.BACKWARD
            is_kept = node < 1 << 63 and next_node_number() - node <= NODES_KEPT
            forward = self._node_sites[node % NODES_KEPT] if is_kept else None
            return Phase.BACKWARD, _innermost_site() or forward or user_site()
        site = user_site()
        self._note_new_nodes(site)
        if self.is_loading:
            return Phase.DATA, site
        if progress.thread.is_in_model:
            return Phase.FORWARD, site
        if not self.thread.is_main and torch.is_grad_enabled() and not self.is_forward(case):
            return Phase.DATA, site  # A thread that reads ahead, or pins memory, tells nothing about the loop.
        if self.stage is not Phase.BACKWARD:
            return self.stage, site
        if case.op.written or not torch.is_grad_enabled():  # Clipping, unscaling, or an update written by hand.
            self.stage = Phase.OPTIMIZER
            return Phase.OPTIMIZER, site
        return Phase.FORWARD, site

    def _note_new_nodes(self, site: Site | None) -> None:
        """Give autograd's newest nodes this site. Those of views so get the line of the next op that computes."""
        following = next_node_number()
        for number in range(max(self.thread.next_node, following - NODES_KEPT), following):
            self._node_sites[number % NODES_KEPT] = site
        self.thread.next_node = following


def user_site() -> Site | None:
    return _innermost_site() or next(iter(user_stack()), None)


def _innermost_site() -> Site | None:
    """Return the user's innermost site. In a backward pass, only a hook or a custom function counts."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (code := frame.f_code) is not ENGINE_CODE:
        if owner_of(code.co_filename) is Owner.USER:
            return Site(code, frame.f_lasti)
        frame = frame.f_back
    return None

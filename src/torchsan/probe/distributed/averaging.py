"""Notice a script that averages the weights itself, through a copy of them, as local SGD does."""

import functools
import weakref

import torch
from torch import nn

from torchsan.probe import bus, core
from torchsan.probe.distributed import rank
from torchsan.probe.distributed.fingerprints import can_read, digest_of, hand_in_fingerprints
from torchsan.probe.distributed.rank import Rank
from torchsan.probe.events.loop import BeforeUpdate, ModelCall
from torchsan.probe.events.program import RankLeaving
from torchsan.probe.guard import contained
from torchsan.probe.loop.readings import Readings
from torchsan.probe.tensors.origins import PLAIN_TYPES
from torchsan.runlog.ranks import Rewrote

MOST_RECORDS = 64


class Averaging:
    """Logs what the weights were and became, if they change after an exchange of what may be their copy.

    A shape proves nothing. The supervisor takes it for averaging only if weights that differed have become equal.
    """

    def __init__(self) -> None:
        self._modules: list[weakref.ref[nn.Module]] = []
        self._sizes: set[int] = set()
        self._before: list[str] = []
        """Filled by the next reading."""
        self._held: list[torch.Tensor | None] = []
        """The weights, until they are compared or their module dies. The script's last act may be to average them."""
        self._records = 0

    def watch(self, module: weakref.ref[nn.Module]) -> None:
        if not self._modules:
            compare = bus.only_while(lambda _: self._held)(functools.partial(self._compare))
            for kind in BeforeUpdate, ModelCall, RankLeaving:
                bus.subscribe(kind, compare)
        if module not in self._modules and (alive := module()) is not None:
            self._modules.append(weakref.ref(alive, self._let_go))
        self._sizes = {weight.numel() for weight in self._weights() if weight.dim() > 1}

    def on_exchange(self, tensor: torch.Tensor) -> None:
        """Weights travel one by one, or flattened together."""
        if self._sizes and not self._held and self._records < MOST_RECORDS:
            is_flat = tensor.dim() == 1 and tensor.numel() >= min(self._sizes)
            if is_flat or tensor.numel() in self._sizes:
                self._held, self._before = [*self._weights()], []
                hand_in_fingerprints(self._held, self._before.extend)
                bus.refresh()

    def _compare(self, event: object) -> None:
        if self._held and (me := rank.current()) is not None:
            hand_in_fingerprints(self._held, functools.partial(self._log, me, self._before))
            # An update may be an outer optimizer's, whose result is yet to be copied.
            if not isinstance(event, BeforeUpdate):
                self._held = []
            if isinstance(event, RankLeaving):
                core.of_episode(Readings).read()

    @contained
    def _let_go(self, _: object) -> None:
        """Take a last look at the weights of a module that has died."""
        if self._held and (me := rank.current()) is not None and can_read():
            hand_in_fingerprints(self._held, functools.partial(self._log, me, self._before))
        alive = set(map(id, self._weights()))
        self._held = [weight if id(weight) in alive else None for weight in self._held]

    def _log(self, me: Rank, before: list[str], after: list[str]) -> None:
        if changed := [pair for pair in zip(before, after, strict=True) if pair[1] and pair[0] != pair[1]]:
            me.write(Rewrote(*map(digest_of, zip(*changed, strict=True))))
            self._records += 1

    def _weights(self) -> list[torch.Tensor]:
        modules = (module for reference in self._modules if (module := reference()) is not None)
        return [weight for module in modules for weight in module.parameters() if type(weight) in PLAIN_TYPES]

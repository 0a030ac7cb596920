"""`--steps`: each rank stops itself, and a parent that waits for spawned ranks stops with them."""

import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.multiprocessing

from torchsan.probe import bus, core
from torchsan.probe.events.loop import Backward, CompiledStep, GradientsReturned, OtherThreadStepped, Step, StepByHand
from torchsan.probe.events.program import Crash, Enough
from torchsan.probe.loop.optimizers import all_optimizers
from torchsan.probe.loop.progress import Progress
from torchsan.probe.patches import Patches
from torchsan.runlog import Kind
from torchsan.stored.files import raise_flag

STEADY_STEPS, MOST_STEPS = 4, 12


class StepLimit:
    def __init__(self, limit: int | None) -> None:
        """Without a limit, stop once the memory is steady: after a few steps, and two of each optimizer."""
        self._steps = Counter[int]()
        self._limit, self._flag, self._log = limit, core.current.options.run.step_limit_flag, core.current.log
        self._in_other_threads = 0

    def install(self, patches: Patches) -> None:
        bus.subscribe(Step, self._on_step)
        if self._limit is None:
            bus.subscribe(Backward, self._on_backward)
        bus.subscribe(StepByHand, self._on_step_by_hand)
        bus.subscribe(CompiledStep, lambda _: self._stop_if_reached(core.step_number() + self._in_other_threads))
        bus.subscribe(OtherThreadStepped, self._on_other_thread)
        bus.subscribe(Enough, self._lower_limit)
        patches.wrap(torch.multiprocessing.ProcessContext, "join", self._join)

    def _lower_limit(self, _: Enough) -> None:
        self._limit = core.step_number() + self._in_other_threads

    def _on_step(self, step: Step) -> None:
        if self._limit is None:
            self._steps[id(step.optimizer)] += 1
        self._stop_if_reached(core.step_number() + self._in_other_threads)

    def _on_backward(self, _: Backward) -> None:
        """Stop a loop that updates its weights by hand."""
        if core.of_episode(Progress).backward_passes > MOST_STEPS and not all_optimizers():
            self._limit = core.step_number()
            self._stop_if_reached(self._limit)

    def _on_step_by_hand(self, step: StepByHand) -> None:
        """Stop at the next gradient, since only then is the update known to be complete."""
        for kind in (Backward, GradientsReturned) if step.count == self._limit else ():
            bus.subscribe(kind, lambda _: self._stop_if_reached(step.count))

    def _on_other_thread(self, _: OtherThreadStepped) -> None:
        self._in_other_threads += 1
        self._stop_if_reached(core.step_number() + self._in_other_threads)

    def _stop_if_reached(self, count: int) -> None:
        if self._limit is None:
            is_steady = count >= STEADY_STEPS and all(self._steps[id(each)] >= 2 for each in all_optimizers())
            if not is_steady and count < MOST_STEPS:
                return
            self._limit = count
        if count == self._limit:
            self._log.write(Kind.STEP, count=count)
            self._log.write(Kind.STEP_LIMIT)
            raise_flag(self._flag)
        if count >= self._limit:
            bus.publish(Crash())
            raise SystemExit(0)  # Runs the script's `finally` blocks, and passes its `except Exception`.

    def _join(self, original: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
        have_all_ended = original(*args, **kwargs)
        if have_all_ended and os.path.exists(self._flag):
            raise SystemExit(0)  # What follows would look for results that the ranks never reached.
        return have_all_ended

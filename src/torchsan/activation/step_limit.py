"""`--steps`: each rank stops itself, and a parent that waits for spawned ranks stops with them."""

import os
from collections.abc import Callable
from typing import Any

import torch.multiprocessing

from torchsan.probe import bus, core
from torchsan.probe.events.loop import Step
from torchsan.probe.events.program import Crash
from torchsan.probe.patches import Patches
from torchsan.runlog import Kind
from torchsan.stored.files import raise_flag


class StepLimit:
    def __init__(self, limit: int) -> None:
        self._limit, self._flag, self._log = limit, core.current.options.run.step_limit_flag, core.current.log

    def install(self, patches: Patches) -> None:
        bus.subscribe(Step, self._on_step)
        patches.wrap(torch.multiprocessing.ProcessContext, "join", self._join)

    def _on_step(self, step: Step) -> None:
        if step.count == self._limit:
            self._log.write(Kind.STEP, count=step.count)
            self._log.write(Kind.STEP_LIMIT)
            raise_flag(self._flag)
        if step.count >= self._limit:
            bus.publish(Crash())
            raise SystemExit(0)  # Runs the script's `finally` blocks, and passes its `except Exception`.

    def _join(self, original: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
        have_all_ended = original(*args, **kwargs)
        if have_all_ended and os.path.exists(self._flag):
            raise SystemExit(0)  # What follows would look for results that the ranks never reached.
        return have_all_ended

"""`--steps`: each rank stops itself, and a parent that waits for spawned ranks stops with them."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import torch.multiprocessing

from torchsan.events import EventWriter, Kind, RunDirectory
from torchsan.probe import bus
from torchsan.probe.happenings import Crash, Step
from torchsan.probe.patches import Patches
from torchsan.stored.files import create_private


class StepLimit:
    def __init__(self, limit: int, run: RunDirectory, log: EventWriter) -> None:
        self._limit = limit
        self._flag = run.step_limit_flag
        self._log = log

    def install(self, patches: Patches) -> None:
        bus.subscribe(patches, Step, self._on_step)
        patches.wrap(torch.multiprocessing.ProcessContext, "join", self._join)

    def _on_step(self, step: Step) -> None:
        if step.count == self._limit:
            self._log.write(Kind.STEP, count=step.count)
            self._log.write(Kind.STEP_LIMIT)
            with contextlib.suppress(OSError):
                os.close(create_private(self._flag))
        if step.count >= self._limit:
            bus.publish(Crash())
            raise SystemExit(0)  # Runs the script's `finally` blocks, and passes its `except Exception`.

    def _join(self, original: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
        have_all_ended = original(*args, **kwargs)
        if have_all_ended and os.path.exists(self._flag):
            raise SystemExit(0)  # What follows would look for results that the ranks never reached.
        return have_all_ended

"""Write the count of optimizer steps to the log: ever less often, so that a month's log holds about a thousand."""

import time

from torchsan.activation.finding_log import FindingLog
from torchsan.probe import bus, core
from torchsan.probe.events.loop import CompiledStep, OptimizerCreated, OtherThreadStepped, Step, StepByHand
from torchsan.probe.events.program import Exit, StateLoaded
from torchsan.runlog import Kind

STEPS_ALL_LOGGED, STEPS_ALL_LOGGED_IN_REHEARSAL, LEAST_SECONDS, SHARE_OF_RUN = 20, 100, 5, 0.01


class StepLog:
    def __init__(self) -> None:
        self._log, self._findings = core.current.log, core.of_episode(FindingLog)
        self._began, self._next_time = time.monotonic(), 0.0
        self._all_logged = STEPS_ALL_LOGGED_IN_REHEARSAL if core.current.options.is_rehearsal else STEPS_ALL_LOGGED
        self._raises_logged = 0
        self._has_stepped = self._has_optimizer = self._has_other_thread = self._has_loaded = False

    @bus.on(OptimizerCreated)
    def on_optimizer(self, _: OptimizerCreated) -> None:
        if not core.step_number() and not self._has_optimizer:
            self._has_optimizer = True
            self._log.write(Kind.OPTIMIZER_CREATED)

    @bus.on(StateLoaded)
    def on_load(self, _: StateLoaded) -> None:
        if not core.step_number() and not self._has_loaded:
            self._has_loaded = True
            self._log.write(Kind.STATE_LOADED)

    @bus.on(Step, StepByHand, CompiledStep)
    def on_step(self, _: object) -> None:
        self._findings.unlogged_raise = None
        self._has_stepped, now, count = True, time.monotonic(), core.step_number()
        has_survived_error = self._raises_logged != self._findings.raises_logged
        if now >= self._next_time or count <= self._all_logged or has_survived_error:
            self._next_time = now + max(LEAST_SECONDS, (now - self._began) * SHARE_OF_RUN)
            self._raises_logged = self._findings.raises_logged
            self._log.write(Kind.STEP, count=count)

    @bus.on(OtherThreadStepped)
    def on_other_thread(self, _: OtherThreadStepped) -> None:
        if not self._has_other_thread:
            self._has_other_thread = True
            self._log.write(Kind.OTHER_THREAD)

    @bus.on(Exit)
    def on_exit(self, _: Exit) -> None:
        if self._has_stepped:  # A forked worker inherits the count, and makes no step.
            self._log.write(Kind.STEP, count=core.step_number(), at_exit=True)

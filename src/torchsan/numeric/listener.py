"""Connect one episode's watch to the probe: its events, its function mode and its calls of modules."""

import sys
from collections.abc import Callable
from typing import Any

from torchsan.compat.internals import loss_scale_of, no_torch_function
from torchsan.numeric import weight_edits
from torchsan.numeric.events import Harm
from torchsan.numeric.seen_by_script import ScriptObserver
from torchsan.numeric.tape import shards
from torchsan.numeric.tape.module_calls import ModuleCalls
from torchsan.numeric.tape.recorder import TapeRecorder, stop_taping
from torchsan.numeric.watch import Watch
from torchsan.probe import bus, core, guard
from torchsan.probe.code.frames import site_of, user_stack
from torchsan.probe.dataparallel.parallel_call import ReplicasReturned, ReplicasStarting
from torchsan.probe.events.loop import (
    BackwardEnded,
    BackwardFailed,
    BeforeCompiledUpdate,
    BeforeUpdate,
    ClippedByNorm,
    CompiledBackwardEnded,
    CompiledCallEnded,
    LossScaled,
    ModeEnded,
    OptimizerCreated,
    ScalerStepped,
    Step,
    StepCalled,
    ZeroGrad,
)
from torchsan.probe.events.program import Collective, Exit, SettingChanging, Uncaught
from torchsan.probe.loop.backward import all_scalers
from torchsan.probe.loop.function_mode import MainMode, unwatched
from torchsan.probe.loop.optimizers import all_optimizers
from torchsan.probe.loop.progress import Progress
from torchsan.probe.loop.readings import Readings
from torchsan.probe.tensors.facts import facts_of
from torchsan.probe.tensors.origins import storage_of


class NumericListener:
    def __init__(self) -> None:
        watch = self._watch = core.of_episode(Watch)
        self._script = ScriptObserver(watch)
        self._recorder = core.of_episode(MainMode).mode.tape = TapeRecorder(watch.tapes, self._script)
        self._modules = ModuleCalls(self._recorder, watch.models, watch.scales.layers.note)
        core.current.surround_module = self._modules.surround
        self._readings, self._progress = core.of_episode(Readings), core.of_episode(Progress)
        self._has_failed = False

    def forget(self) -> None:
        self._watch.forget()
        self._script.after_backward()
        weight_edits.forget()

    @bus.on(BackwardEnded)
    def after_backward(self, ended: BackwardEnded) -> None:
        backward, site = ended.backward, self._progress.site_of_pass
        self._safely(self._watch.after_backward, backward.outputs, backward.seeds, site, ended.optimizers)
        self._script.after_backward()

    @bus.on(CompiledBackwardEnded)
    def after_compiled_backward(self, ended: CompiledBackwardEnded) -> None:
        if self._recorder.compiled and self._recorder.compiled.end_at_backward(ended.outputs):
            scales = (scale for scale in map(loss_scale_of, all_scalers()) if scale is not None)
            self._watch.loss_scale = next(scales, None)
            self._safely(self._watch.after_backward, ended.outputs, None, site_of(sys._getframe()), all_optimizers())
            self.before_compiled_update()

    @bus.on(BeforeCompiledUpdate)
    def before_compiled_update(self, _: object = None) -> None:
        """Look now, since the updates that may follow cannot be seen."""
        for optimizer in all_optimizers():
            self._safely(self._watch.before_step, optimizer)
        self._readings.read()
        for optimizer in all_optimizers():
            self._safely(self._watch.before_compiled_update, optimizer)
        self._modules.wholes.before_update()

    @bus.on(CompiledCallEnded)
    def after_compiled_call(self, ended: CompiledCallEnded) -> None:
        self._safely(self._watch.after_compiled_call, ended.stepped)
        if ended.stepped or ended.has_passed:
            self.end_accumulation()

    @bus.on(BackwardFailed)
    def on_failed_backward(self, failed: BackwardFailed) -> None:
        def suspect() -> None:
            watch, backward, site = self._watch, failed.backward, next(iter(user_stack()), None)
            watch.judge_unread()
            watch.suspicion = watch.suspect(Harm.GRADIENT, backward.outputs, site, seeds=backward.seeds, spoiled=[])

        if "returned nan" in str(failed.error):  # `detect_anomaly`
            self._safely(suspect)

    @bus.on(LossScaled)
    def on_scaled(self, scaled: LossScaled) -> None:
        self._watch.loss_scale = loss_scale_of(scaled.scaler)

    @bus.on(ClippedByNorm)
    def on_clipped(self, clipped: ClippedByNorm) -> None:
        self._safely(self._watch.after_clipping, clipped.norm)

    @bus.on(ZeroGrad, ScalerStepped)
    def end_accumulation(self, _: object = None) -> None:
        if self._watch.unread:
            self._safely(self._watch.judge_unread)
        self._watch.were_gradients_cleared = True

    def follows_steps(self) -> bool:
        """Whether there is more to do in a step than to read the norms."""
        is_any_new = not all(map(self._watch.updates.has_stepped, all_optimizers()))
        return bus.is_unsteady() or self._watch.follows_steps or is_any_new

    @bus.on(StepCalled)
    @bus.only_while(follows_steps)
    def before_step(self, event: StepCalled) -> None:
        self._safely(self._watch.before_step, event.optimizer)

    @bus.on(BeforeUpdate)
    def before_update(self, event: BeforeUpdate) -> None:
        self._safely(self._watch.before_update, event.optimizer)
        self._modules.wholes.before_update()

    @bus.on(Step)
    @bus.only_while(follows_steps)
    def after_update(self, step: Step) -> None:
        self._safely(self._watch.after_update, step.optimizer)

    @bus.on(OptimizerCreated)
    def on_optimizer(self, _: OptimizerCreated) -> None:
        self._watch.scales.on_new_optimizer()

    @bus.on(ReplicasStarting, ReplicasReturned)
    def on_replicas(self, event: ReplicasStarting | ReplicasReturned) -> None:
        self._watch.models.on_replicas(event)

    @bus.on(Collective)
    def mark_received(self, collective: Collective) -> None:
        self._watch.tapes.current.effects += 1
        if collective.role in ("", "gradients") and not self._watch.tapes.obstacle:
            shards.keep_received(collective)
        for tensor in collective.tensors if collective.role in ("", "batchnorm", "fsdp") else ():
            if (storage := storage_of(tensor)) is not None:
                facts_of(storage).is_received = True

    @bus.on(SettingChanging)
    def keep_setting(self, change: SettingChanging) -> None:
        tapes = self._watch.tapes
        for tape in filter(None, (tapes.current, tapes.previous)):
            tape.settings.setdefault((len(tape.calls), id(change.module), change.name), change.before)

    @bus.on(ModeEnded)
    def on_mode_ended(self, ended: ModeEnded) -> None:
        self._safely(self._watch.judge_unread)
        self._watch.tapes.forget()
        stop_taping(self._watch.tapes, ended.reason)

    @bus.on(Uncaught)
    def on_uncaught(self, uncaught: Uncaught) -> None:
        if not self._has_failed and self._readings.can_read():
            self._safely(self._watch.judge_unread)
            unwatched(self._script.on_crash, uncaught.error)

    @bus.on(Exit)
    def on_exit(self, _: Exit) -> None:
        for action in self._watch.judge_unread, self._script.at_exit, self._watch.at_exit:
            self._safely(action)

    def _safely(self, action: Callable[..., None], *args: Any) -> None:
        """Run the action, if the device may be used now. A failure ends the watch."""
        if self._has_failed or self._watch.found is not None or not self._readings.can_read():
            return
        try:
            with no_torch_function():
                action(*args)
        except Exception as error:
            guard.raise_if_scripts(error)
            self._has_failed = True
            self._recorder.fail(error)

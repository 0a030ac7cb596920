"""The one place that turns a process with torch into a recorded one, for `diff`, `record` and `replay`."""

import json
import os
import sys
import traceback
from collections.abc import Callable

from torchsan import virtual
from torchsan.activation import children
from torchsan.activation.step_limit import StepLimit
from torchsan.activation.uncaught import UncaughtErrors, chain_of, describe
from torchsan.compat.dispatcher import Kernel
from torchsan.compat.interception import COMPILER, compile_with_eager_draws
from torchsan.config import ProbeOptions
from torchsan.config.sides import SideSettings
from torchsan.diff import settings, taps
from torchsan.diff.draws import Draws
from torchsan.diff.journal import Journal
from torchsan.diff.milestones import Milestones
from torchsan.diff.recorder import Recorder
from torchsan.diff.seedings import Seedings
from torchsan.events import EventWriter, Kind
from torchsan.imports import AfterImport
from torchsan.probe import bus, frames, optimizers, origins
from torchsan.probe.happenings import Exit, Unsupported
from torchsan.probe.patches import Patches
from torchsan.recordings import Order
from torchsan.virtual import generators, kernels


def activate(options: ProbeOptions, log: EventWriter, uncaught: UncaughtErrors) -> Patches:
    """Everything that this does is undone by the result's `undo`. No check runs."""
    order, patches = Order(**json.loads(options.recording or "")), Patches()
    try:
        frames.install(patches, options.user_code)
        optimizers.install(patches)
        children.install(patches, uncaught)
        beneath = _add_virtual_gpus(patches, options) if options.virtual_gpus else None
        settings.apply(patches, SideSettings(tuple(order.settings)))
        if order.folder is not None:
            _record(patches, Journal(order.folder, order.cap), order.settings, beneath, options.steps)
        if options.steps is not None:
            StepLimit(options.steps, options.run, log).install(patches)
    except BaseException:
        patches.undo()
        raise
    _report_problems(patches, log)

    def on_uncaught(error: BaseException) -> None:
        for link in chain_of(error):
            frames.hide_own_frames(link)

    patches.on_undo(uncaught.listen(on_uncaught, lambda: bus.publish(Exit())))
    return patches


def _add_virtual_gpus(patches: Patches, options: ProbeOptions) -> Callable[[str], Kernel]:
    origins.install(patches)
    virtual.install(patches, options.virtual_gpus, options.machine)
    # Every side draws from the CPU's generator.
    patches.set(generators, draw=lambda call, origin: taps.seen_through(call.operator.name, call.run))
    patches.set(virtual.optimizers, may_skip_kernels=False)
    return kernels.kernel_for


def _record(
    patches: Patches, journal: Journal, words: list[str], beneath: Callable[[str], Kernel] | None, limit: int | None
) -> None:
    recorder = Recorder(journal, Draws(patches), words)
    Milestones(recorder, limit).install(patches)
    recorder.outputs.install(patches)
    taps.install(patches, recorder.observe, beneath)
    bus.subscribe(patches, Exit, lambda _: recorder.finish())
    os.register_at_fork(after_in_child=journal.begin)

    def exit_at_once(original: Callable[..., None], /, *args: int, **kwargs: int) -> None:
        with recorder.guard:
            recorder.finish()
        original(*args, **kwargs)

    patches.wrap(os, "_exit", exit_at_once)

    def watch_compiler(_: object) -> None:
        journal.summary.is_compiled = True
        compile_with_eager_draws()

    hook = AfterImport({"numpy.random": Seedings(patches, recorder).watch, COMPILER: watch_compiler})
    hook.install()
    patches.on_undo(lambda: sys.meta_path.remove(hook))


def _report_problems(patches: Patches, log: EventWriter) -> None:
    def on_failure(failure: bus.ListenerFailed) -> None:
        where = traceback.extract_tb(failure.error.__traceback__)[-1]
        message = f"the recorder failed at {os.path.basename(where.filename)}:{where.lineno}: {describe(failure.error)}"
        is_disk = isinstance(failure.error, OSError)
        fix = "make room for the recording" if is_disk else "please report this, with the command that you ran"
        log.write(Kind.PROBLEM, outcome="internal-error", message=message, fix=fix)

    def on_unsupported(found: Unsupported) -> None:
        log.write(Kind.PROBLEM, outcome="unsupported", message=f"virtual GPUs cannot run {found.what}", fix=found.fix)

    bus.subscribe(patches, bus.ListenerFailed, on_failure)
    bus.subscribe(patches, Unsupported, on_unsupported)

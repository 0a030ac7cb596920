"""The one place that turns a process with torch into a watched one."""

from torchsan import numeric, virtual
from torchsan.activation import children, coverage
from torchsan.activation.endings import explain_uncaught
from torchsan.activation.failing_exit import FailingExit
from torchsan.activation.reporter import Reporter
from torchsan.activation.short_epochs import ShortEpochs
from torchsan.activation.step_limit import StepLimit
from torchsan.activation.uncaught import UncaughtErrors
from torchsan.checks import all_checks
from torchsan.config import ProbeOptions
from torchsan.events import EventWriter
from torchsan.probe import (
    backward,
    bus,
    checkpoints,
    data_parallel,
    distributed,
    frames,
    loaders,
    module_returns,
    modules,
    optimizers,
    origins,
    real_cuda,
    warning_sites,
)
from torchsan.probe.happenings import Crash, Exit, Uncaught
from torchsan.probe.lost_writes import LostWrites
from torchsan.probe.patches import Patches


def activate(options: ProbeOptions, log: EventWriter, uncaught: UncaughtErrors) -> Patches:
    """Everything that this does is undone by the result's `undo`."""
    patches = Patches()
    try:
        frames.install(patches, options.user_code)
        for part in origins, modules, optimizers, loaders, backward, data_parallel, checkpoints, warning_sites:
            part.install(patches)
        LostWrites(patches)
        failing_exit = FailingExit(patches)
        children.install(patches, uncaught)
        if options.virtual_gpus:
            module_returns.install(patches)
            virtual.install(patches, options.virtual_gpus, options.machine, options.gpu_memory)
        else:
            real_cuda.install(patches)
        # After the virtual GPUs, so that it sees the backend that the script asked for.
        distributed.install(patches, options.run)
        coverage.install(patches, options, log)
        if options.batches is not None:
            ShortEpochs(options.batches).install(patches)
        reporter = Reporter(log, lambda: all_checks(options.is_rehearsal), keep_going=options.keep_going)
        reporter.install(patches)
        numeric.install(patches)
        if options.steps is not None:
            StepLimit(options.steps, options.run, log).install(patches)
    except BaseException:
        patches.undo()
        raise

    def on_uncaught(error: BaseException) -> None:
        bus.publish(Uncaught(error))
        explain_uncaught(error, reporter, on_virtual_gpus=bool(options.virtual_gpus))
        bus.publish(Crash())

    def on_exit() -> None:
        uncaught.hear(failing_exit.error)
        bus.publish(Exit())

    patches.on_undo(uncaught.listen(on_uncaught, on_exit))
    return patches

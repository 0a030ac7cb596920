"""Turn a process with torch into a watched one."""

from collections.abc import Sequence

from torchsan import virtual
from torchsan.activation import check_runner, children, coverage, forks
from torchsan.activation.failing_exit import FailingExit
from torchsan.activation.fatal_error import explain_uncaught
from torchsan.activation.finding_log import FindingLog
from torchsan.activation.forecast_log import ForecastLog
from torchsan.activation.short_epochs import ShortEpochs
from torchsan.activation.step_limit import StepLimit
from torchsan.activation.step_log import StepLog
from torchsan.activation.uncaught import UncaughtErrors
from torchsan.checks import all_checks, observers_of_families
from torchsan.checks.check import Check, Observer
from torchsan.config import ProbeOptions
from torchsan.config.gpu_models import GPU_MODELS, GpuModel
from torchsan.findings.rules import CHECKED_BY_RUN
from torchsan.numeric.events import NonFinite
from torchsan.numeric.unwritten import UnwrittenUsed
from torchsan.probe import bus, distributed
from torchsan.probe.code import frames, warning_sites
from torchsan.probe.core import Probe
from torchsan.probe.dataparallel import data_parallel
from torchsan.probe.dataparallel.parallel_call import ReplicasReturned
from torchsan.probe.distributed import checkpoints
from torchsan.probe.events.faults import Fault
from torchsan.probe.events.gpu import OperatorRan
from torchsan.probe.events.loop import GraphUsed, LossCalled, Traced
from torchsan.probe.events.program import Crash, Exit, LoadedOntoGpu, TensorAssigned, Uncaught
from torchsan.probe.guard import contained
from torchsan.probe.loop import (
    backward,
    clipping,
    compiled,
    function_mode,
    loaders,
    module_calls,
    modules,
    optimizers,
    progress,
)
from torchsan.probe.loop.births import Births
from torchsan.probe.loop.by_hand import UpdatesByHand
from torchsan.probe.loop.readings import Readings
from torchsan.probe.tensors import origins
from torchsan.runlog import EventWriter
from torchsan.virtual.machine.devices import Machine

SHARED_OBSERVERS = (
    Observer(modules.install, (TensorAssigned, Fault)),
    Observer(data_parallel.install, (ReplicasReturned, Fault)),
    Observer(checkpoints.install, (LoadedOntoGpu,)),
    Observer(lambda _: bus.attach(Births), (GraphUsed,)),
)
ACCESSES = Observer(virtual.publish_accesses, (OperatorRan,))
FUNCTION_MODE = Observer(function_mode.install, (NonFinite, LossCalled, Traced))
COMPILED_CALLS = Observer(compiled.install, FUNCTION_MODE.kinds)
CLIPPING = Observer(clipping.install, FUNCTION_MODE.kinds)
BY_HAND = Observer(lambda _: bus.attach(UpdatesByHand), FUNCTION_MODE.kinds)


def activate(
    options: ProbeOptions, log: EventWriter, uncaught: UncaughtErrors, checks: Sequence[Check] | None = None
) -> Probe:
    """Open a probe, whose `close` undoes it all. By default all enabled checks run, but in a recording none."""
    if checks is None:
        is_idle = options.recording or set(options.disable) >= set(CHECKED_BY_RUN)
        checks = [] if is_idle else [each for each in all_checks() if _can_run(each, options)]
    probe = Probe(options, log)
    probe.open()
    try:
        _install(probe, uncaught, checks)
    except BaseException:
        probe.close()
        raise
    return probe


def _can_run(check: Check, options: ProbeOptions) -> bool:
    needs_values = check.family == "numeric" and UnwrittenUsed not in check.kinds
    return check.family not in options.disable and not (needs_values and options.full_size)


def _install(probe: Probe, uncaught: UncaughtErrors, checks: Sequence[Check]) -> None:
    patches, options = probe.patches, probe.options
    for base in frames, origins, warning_sites:
        base.install(patches)
    children.install(patches, uncaught)
    bus.attach(FindingLog)
    bus.attach(Readings)
    probe.after_fork.append(forks.begin_own_episode)
    if checks:
        check_runner.install(patches, checks)
        coverage.install()
        bus.attach(StepLog)
    if options.recording:
        from torchsan.diff.record import recording
    if options.virtual_gpus:
        computing = recording.SHARED_DRAWS if options.recording else None
        model = GPU_MODELS[options.gpu_model] if options.gpu_model else GpuModel()
        virtual.install(patches, Machine(options.machine, options.virtual_gpus, model), options.gpu_memory, computing)
        if options.full_size:
            bus.attach(ForecastLog)
    if options.recording:
        recording.install(probe)
    else:  # After the virtual GPUs, so that it sees the backend that the script asked for.
        distributed.install(patches)
    if options.tracing:
        from torchsan.tracing import start

        start.install(patches, options.tracing)
    last = ACCESSES, FUNCTION_MODE, CLIPPING, COMPILED_CALLS, BY_HAND
    for observer in *SHARED_OBSERVERS, *observers_of_families(options.disable), *last:
        if bus.is_wanted(*observer.kinds):
            observer.install(patches)
    for part_of_loop in progress, loaders, module_calls, backward, optimizers:
        part_of_loop.install(patches)
    if options.batches is not None:
        ShortEpochs(options.batches).install(patches)
    if options.steps is not None or options.full_size:  # Last, since its listener ends the process.
        StepLimit(options.steps).install(patches)
    failing_exit = FailingExit(patches)

    def on_uncaught(error: BaseException) -> None:
        bus.publish(Uncaught(error))
        explain_uncaught(error)
        bus.publish(Crash())

    @contained
    def on_exit() -> None:
        uncaught.hear(failing_exit.error)
        bus.publish(Exit())

    patches.on_undo(uncaught.listen(on_uncaught, on_exit))

"""What every Python process of the command does as it starts. Standard library only, and cheap."""

import contextlib
import os
import sys
from types import ModuleType

from torchsan.activation import economies
from torchsan.activation.uncaught import UncaughtErrors, describe
from torchsan.compat.versions import ADVICE, is_supported
from torchsan.config import OPTIONS_VARIABLE, ProbeOptions, cast
from torchsan.imports import AfterImport
from torchsan.rehearsal.changes import is_announced_by_kernel
from torchsan.runlog import EventWriter, Kind
from torchsan.uploads import hold_uploads


def start() -> None:
    options = ProbeOptions.decode(os.environ[OPTIONS_VARIABLE])
    if options.full_size:
        cast.take_role(options.nodes)
    run = options.run
    log = EventWriter(run)
    log.write(Kind.PYTHON_STARTED, executable=sys.executable)
    economies.skip_last_collections(options)
    uncaught = UncaughtErrors(log)
    uncaught.install(run.ending_flag)
    if options.keeper is not None and is_announced_by_kernel(options.node):
        from torchsan.rehearsal import interruptions

        interruptions.install()
    elif options.keeper is not None:
        from torchsan.rehearsal import audit

        audit.install(audit.over_socket(options.keeper, run, log))
    if options.patched:
        from torchsan.activation import patched_sources

        patched_sources.install(options.patched)
    if options.holds_uploads:
        hold_uploads(lambda service, what: log.write(Kind.UPLOAD_HELD, service=service, what=what), run.held_uploads)

    def on_torch(torch: ModuleType) -> None:
        if not hasattr(torch, "_C"):
            return _report_hidden_torch(log, torch)
        version = str(getattr(torch, "__version__", ""))
        log.write(Kind.TORCH_IMPORTED, version=version)
        _show_crashes()
        try:
            economies.keep_freed_memory(options)
            if not is_supported(version):
                return _give_up(log, version, "it is too old", stops=not options.watch_only)
            from torchsan.activation import first_batch, torchrun
            from torchsan.activation.activate import activate

            probe = activate(options, log, uncaught)
            torchrun.install(probe)
            if options.keeper is not None:
                first_batch.install(probe)
        except Exception as error:
            _give_up(log, version, describe(error), stops=bool(options.virtual_gpus))

    during_import = economies.collection_paused if options.is_rehearsal else contextlib.nullcontext
    AfterImport({"torch": on_torch, "torch._dynamo": lambda _: None}, during_import).install()


def _show_crashes() -> None:
    """Turn on `faulthandler`, so that a segfault prints a traceback."""
    import faulthandler

    if sys.__stderr__ is not None and not faulthandler.is_enabled():
        faulthandler.enable(2, all_threads=False)


def _report_hidden_torch(log: EventWriter, module: ModuleType) -> None:
    """Log that a file or folder of the user's hides the installed torch."""
    place = next(iter(getattr(module, "__path__", ())), module.__file__)
    message = f"`import torch` found {place}, which hides the installed torch"
    log.write(Kind.PROBLEM, outcome="nothing-observed", message=message, fix=f"rename {place}")


def _give_up(log: EventWriter, version: str, reason: str, *, stops: bool) -> None:
    message = f"torchsan cannot watch torch {version} ({reason})"
    fix = f"{ADVICE}, or a newer torchsan" if is_supported(version) else ADVICE
    log.write(Kind.PROBLEM, outcome="unsupported", message=message, fix=fix)
    if stops:  # Without virtual GPUs that it was promised, a script would take other paths, or fail as if at fault.
        raise SystemExit(4)

"""What every Python process of the command does as it starts. Standard library only, and cheap."""

import functools
import gc
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torchsan.activation.uncaught import UncaughtErrors, describe
from torchsan.config import OPTIONS_VARIABLE, ProbeOptions
from torchsan.events import EventWriter, Kind, RunDirectory
from torchsan.imports import AfterImport
from torchsan.rehearsal import FileGuard
from torchsan.uploads import hold_uploads


def start() -> None:
    options = ProbeOptions.decode(os.environ[OPTIONS_VARIABLE])
    run = RunDirectory(options.run_dir)
    log = EventWriter(run)
    log.write(Kind.PYTHON_STARTED, executable=sys.executable)
    uncaught = UncaughtErrors(log)
    uncaught.install(run.ending_flag)
    guard = FileGuard(run, log) if options.is_rehearsal else None
    if guard:
        guard.install()
    if options.holds_uploads:
        hold_uploads(lambda service, what: log.write(Kind.UPLOAD_HELD, service=service, what=what))

    def on_torch(torch: ModuleType) -> None:
        log.write(Kind.TORCH_IMPORTED, version=str(getattr(torch, "__version__", "")))
        _show_crashes()
        was_collecting = gc.isenabled()
        gc.disable()  # What is made here lives as long as the process, and a full collection takes 0.1 s.
        try:
            if options.recording is None:
                from torchsan.activation.activate import activate
            else:
                from torchsan.activation.recording import activate

            activate(options, log, uncaught)
        except Exception as error:
            _give_up(log, torch, error, can_run_unwatched=not options.virtual_gpus)
        finally:
            if was_collecting:
                gc.enable()
        if guard:
            _guard(guard, torch._C.PyTorchFileWriter, "__init__")
            _guard(guard, torch._C.ScriptModule, "save")
            _guard(guard, torch._C.ScriptFunction, "save")

    def on_safetensors(native: ModuleType) -> None:
        if guard:
            _guard(guard, native, "serialize_file")

    AfterImport({"torch": on_torch, "safetensors._safetensors_rust": on_safetensors}).install()


def _show_crashes() -> None:
    """A segfault leaves no traceback of its own."""
    import faulthandler

    if not faulthandler.is_enabled():
        faulthandler.enable(2, all_threads=False)


def _guard(guard: FileGuard, owner: Any, name: str) -> None:
    """For a function that writes a file from native code, unseen by the audit hook. The path is its second argument."""
    original: Callable[..., Any] = getattr(owner, name)

    @functools.wraps(original)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        guard.before_write(args[1] if len(args) > 1 else kwargs.get("filename"))
        return original(*args, **kwargs)

    setattr(owner, name, guarded)


def _give_up(log: EventWriter, torch: ModuleType, error: Exception, *, can_run_unwatched: bool) -> None:
    log.write(
        Kind.PROBLEM,
        outcome="unsupported",
        message=f"torchsan cannot watch torch {getattr(torch, '__version__', '?')} ({describe(error)})",
        fix="use torch 2.11 to 2.14, or a newer torchsan",
    )
    if not can_run_unwatched:  # Without its GPUs the script would take other paths, or fail as if at fault.
        raise SystemExit(4)

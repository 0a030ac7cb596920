"""Tell a rehearsal's keeper when the training begins. New files from before that are downloads and prepared data."""

import contextlib
from collections.abc import Callable
from os import rmdir  # Bound now: a test's mock must not hear of this.
from os.path import realpath
from typing import Any

import torch

from torchsan.probe import bus
from torchsan.probe.core import Probe, When
from torchsan.probe.events.loop import Backward, BatchRequested, ModelCall, Step
from torchsan.probe.events.program import MadeUpRead, MadeUpSaved


def install(probe: Probe) -> None:
    run, has_signalled = probe.options.run, False

    def signal_training(_: object) -> None:
        nonlocal has_signalled
        if not has_signalled:
            has_signalled = True
            with contextlib.suppress(OSError):
                rmdir(run.training_signal)

    def open_store(original: Callable[..., None], store: object, /, *args: Any, **kwargs: Any) -> None:
        """Mark a `FileStore`'s file as scratch: the real job would hang on one that a rehearsal had left."""
        with contextlib.suppress(OSError, TypeError):
            rmdir(run.scratch_signal + realpath(args[0] if args else kwargs.get("file_name", "")))
        original(store, *args, **kwargs)

    if torch.distributed.is_available():
        probe.patches.wrap(torch.distributed.FileStore, "__init__", open_store)
    for kind in BatchRequested, ModelCall, Backward, Step:
        bus.subscribe(kind, signal_training, When.FIRST)
    for made_up in MadeUpRead, MadeUpSaved:  # No file that is written after these is fit to stay.
        bus.subscribe(made_up, signal_training)

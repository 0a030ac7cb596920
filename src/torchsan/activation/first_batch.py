"""Tell a rehearsal's keeper when the training begins. New files from before that are downloads and prepared data."""

import contextlib
from collections.abc import Callable
from os import rmdir  # Bound now: a test's mock must not hear of this.
from os.path import realpath
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.utils.data import dataloader

from torchsan.events import RunDirectory
from torchsan.probe import bus
from torchsan.probe.happenings import Step
from torchsan.probe.patches import Patches


def tell_keeper(run: RunDirectory) -> None:
    patches, has_told = Patches(), False

    def tell(_: object = None) -> None:
        nonlocal has_told
        if not has_told:
            has_told = True
            with contextlib.suppress(OSError):
                rmdir(run.training_signal)

    def first(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            tell()
        return original(*args, **kwargs)

    def open_store(original: Callable[..., None], store: object, /, *args: Any, **kwargs: Any) -> None:
        """The real job would hang on a rendezvous file that a rehearsal had left."""
        with contextlib.suppress(OSError, TypeError):
            rmdir(run.scratch_signal + realpath(args[0] if args else kwargs.get("file_name", "")))
        original(store, *args, **kwargs)

    if torch.distributed.is_available():
        patches.wrap(torch.distributed.FileStore, "__init__", open_store)
    patches.wrap(dataloader._BaseDataLoaderIter, "__next__", first)
    patches.wrap(torch.nn.Module, "_call_impl", first)
    patches.wrap(torch.autograd, "backward", first)
    bus.subscribe(patches, Step, tell)

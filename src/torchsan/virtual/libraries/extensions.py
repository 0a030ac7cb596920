"""Operators of compiled extensions that have CPU kernels too, such as torchvision's."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torchsan.compat import dispatcher
from torchsan.compat.dispatcher import AUTOCAST_CUDA, Operator, Registrations, has_kernel
from torchsan.probe.core import of_probe
from torchsan.probe.operators import Operators
from torchsan.probe.patches import Patches
from torchsan.virtual.ops import autocast
from torchsan.virtual.ops.kernels import Kernel, needs_kernel


def _add_kernels(names: Iterable[str], registrations: Registrations) -> None:
    for name in names:
        if (has_kernel(name, "CPU") or has_kernel(name, "CUDA")) and needs_kernel(name):
            of_probe(Operators).add(name, Kernel(name).run)
        if has_kernel(name, "AutocastCUDA"):
            registrations.override(name, AUTOCAST_CUDA, functools.partial(autocast.through_fp32, Operator(name)))


def install(patches: Patches, registrations: Registrations) -> None:
    def load_library(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        before = set(dispatcher.operator_names())
        original(*args, **kwargs)
        _add_kernels(set(dispatcher.operator_names()) - before, registrations)

    patches.wrap(type(torch.ops), "load_library", load_library)
    if torch.ops.loaded_libraries:  # As in a notebook. An extension's operators go by the name of its package.
        names = dispatcher.operator_names()
        _add_kernels((name for name in names if name.partition("::")[0] in sys.modules), registrations)

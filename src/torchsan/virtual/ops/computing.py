"""How operators get their results. Where the results are, and what CUDA refuses, is decided apart from this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchsan.compat.dispatcher import Kernel, Operator
from torchsan.compat.modes import dispatch_mode_count, is_in_dual_level
from torchsan.probe import core
from torchsan.probe.operators import Operators
from torchsan.probe.tensors.origins import Origin
from torchsan.probe.tensors.watchlist import Watchlist
from torchsan.virtual.machine import generators
from torchsan.virtual.machine.devices import Machine
from torchsan.virtual.operands import OperatorCall
from torchsan.virtual.ops import layouts

Runner = Callable[[OperatorCall, Origin], Any]


@dataclass(frozen=True)
class Computing:
    """By default the CPU's kernels compute, and each GPU draws random numbers of its own."""

    kernel_of: Callable[[Operator], Kernel] = layouts.cpu_kernel_of
    draw: Runner = generators.draw
    has_values: bool = True
    """False if the results have the right shapes but made-up values. Guards that read values are then left out."""


class Guard(NamedTuple):
    """A look at each call on a GPU, before it computes."""

    check: Callable[[OperatorCall, Origin], None]
    reads_values: bool
    guards_cpu_too: bool = False


def kernels_must_run() -> bool:
    """Whether each operator counts, even where the operands are known to agree. If not, shortcuts may be taken."""
    probe = core.current
    is_observed = probe.on_stamp or probe.options.tracing or probe.state[Operators].has_listeners
    is_emulated = probe.state[Machine].is_bad_fork or not probe.state[Computing].has_values
    return bool(is_observed or is_emulated or dispatch_mode_count() or is_in_dual_level())


def is_routine() -> bool:
    """Whether the step is steady, and nothing asks for its operators or their autograd nodes."""
    return core.current.episode.is_steady and not core.current.state[Watchlist] and not kernels_must_run()

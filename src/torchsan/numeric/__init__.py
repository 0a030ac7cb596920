"""Watch for NaN and exploding scale. Read `watch`, then `tape.recorder`, `nan.search` and `nan.replay`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchsan.compat.internals import pickling_helpers
from torchsan.numeric import inputs, moves
from torchsan.numeric.listener import NumericListener
from torchsan.numeric.nan import batches
from torchsan.numeric.tape import module_calls, shards
from torchsan.numeric.tape.calls import Tapes
from torchsan.probe import bus, core
from torchsan.probe.events.gpu import CountResumed
from torchsan.probe.events.loop import Swapping
from torchsan.probe.loop.function_mode import unwatched
from torchsan.probe.patches import Patches


def install(patches: Patches) -> None:
    bus.attach(NumericListener)
    bus.subscribe(CountResumed, lambda _: core.of_episode(Tapes).leave_count())
    for part in module_calls, batches, inputs, moves, shards:
        part.install(patches)
    patches.wrap(pickling_helpers, "_rebuild_tensor", _unpickle)
    bus.subscribe(Swapping, lambda _: core.of_episode(NumericListener).forget())


def _unpickle(original: Callable[..., Tensor], /, *args: Any) -> Tensor:
    """Note the tensor as coming from outside. Unpickling hands it memory in a way that no mode sees."""
    tensor = unwatched(original, *args)
    inputs.note_if_from_outside(tensor, ())
    return tensor

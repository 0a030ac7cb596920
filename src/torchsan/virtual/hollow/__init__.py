"""`--full-size`: large tensors have shapes and no values. Start at `skipping`."""

import functools

from torchsan.compat.dispatcher import OUTER, Operator
from torchsan.probe.core import of_probe
from torchsan.probe.operators import Operators
from torchsan.probe.patches import Patches
from torchsan.virtual.hollow import escapes, rms_norm, skipping, storage
from torchsan.virtual.ops.computing import Computing

WITHOUT_VALUES = Computing(lambda operator: functools.partial(skipping.run, operator), has_values=False)


def install(patches: Patches) -> None:
    storage.install(patches)
    escapes.install(patches)
    norm = Operator("aten::rms_norm")
    of_probe(Operators).registrations.add(norm.name, OUTER, functools.partial(rms_norm.run, norm))

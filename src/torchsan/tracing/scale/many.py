"""The run on N GPUs: each rank stores its steps for the run on one."""

import pickle
from pathlib import Path
from typing import Any

from torchsan.probe import bus, core
from torchsan.probe.distributed import rank
from torchsan.probe.patches import Patches
from torchsan.tracing.order import Order
from torchsan.tracing.scale import steps
from torchsan.tracing.scale.samples import Samples
from torchsan.tracing.scale.steps import ModelMet, StepTraced, Tensors, whole
from torchsan.tracing.values import pack


class Writer:
    def __init__(self) -> None:
        self._initial: Tensors = {}

    @bus.on(ModelMet)
    def on_model(self, met: ModelMet) -> None:
        self._initial |= {name: whole(tensor) for name, tensor in met.tensors.items()}

    @bus.on(StepTraced)
    def on_step(self, traced: StepTraced) -> None:
        me, samples = rank.current(), core.of_episode(Samples)
        for kind, value in {"initial": self._initial, "samples": samples.kept, "step": traced.step}.items():
            name = f"{kind}-{core.steps_done() - 1}-{me.number if me else 0:04}"
            Path(core.of_probe(Order).path(name)).write_bytes(pack(value))
        self._initial, samples.kept = {}, []


def stored(kind: str, step: int) -> list[Any]:
    """Return what each rank has stored, in the order of the ranks. Only this command writes to the folder."""
    return [
        pickle.loads(path.read_bytes()) for path in sorted(Path(core.of_probe(Order).folder).glob(f"{kind}-{step}-*"))
    ]


def install(patches: Patches) -> None:
    steps.install(patches)
    bus.attach(Writer)

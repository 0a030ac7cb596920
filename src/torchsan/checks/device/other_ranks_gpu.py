"""A rank loads tensors onto a GPU that it does not work on."""

from torchsan.checks.check import on
from torchsan.checks.edits import loading_to_cpu
from torchsan.checks.labels import label
from torchsan.compat.internals import RECEIVE_OBJECT
from torchsan.findings import Finding
from torchsan.findings.rules.device import LOADED_ONTO_OTHER_GPU
from torchsan.probe import bus
from torchsan.probe.code.frames import Site
from torchsan.probe.events.loop import Step
from torchsan.probe.events.program import Collective, Exit, LoadedOntoGpu
from torchsan.probe.loop.optimizers import parameters_of


class OtherRanksGpu:
    def __init__(self) -> None:
        self._loads: dict[tuple[int, Site | None], bool] = {}
        self._own: set[int] = set()

    @on(LoadedOntoGpu)
    def loaded(self, load: LoadedOntoGpu) -> None:
        is_received = any(site.code.co_name == RECEIVE_OBJECT for _, site in load.scene.frames)
        self._loads.setdefault((load.index, load.scene.site), is_received)
        bus.refresh()

    @on(Collective)
    @bus.only_while(lambda self: self._loads or bus.is_unsteady())
    def communicated(self, collective: Collective) -> None:
        if collective.operation != "barrier":
            self._own.update(tensor.get_device() for tensor in collective.tensors[:1] if tensor.is_cuda)

    @on(Step, Exit)
    @bus.only_while(lambda self: self._loads)
    def went_on(self, event: Step | Exit) -> Finding | None:
        """Report a load onto another GPU, now that a step or a collective has shown which are the rank's own."""
        if self._loads and isinstance(event, Step):
            self._own.update(p.get_device() for p in parameters_of(event.optimizer) if p.is_cuda)
        while self._loads and self._own:
            (index, site), is_received = self._loads.popitem()
            if index not in self._own:
                cause = label(site, f"the tensors remember that they were on cuda:{index}")
                return Finding(
                    LOADED_ONTO_OTHER_GPU,
                    f"a rank that works on cuda:{min(self._own)} puts tensors on cuda:{index}",
                    cause=cause,
                    symptom=cause,
                    fix="move tensors to the cpu before putting them in the object"
                    if is_received
                    else 'load with `map_location="cpu"`, or with the rank\'s own device',
                    edits=[] if is_received else loading_to_cpu(site),
                )
        return None

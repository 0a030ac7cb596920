"""What `torch.compile` generates bypasses the dispatcher."""

from types import ModuleType

from torchsan.compat.interception import compile_with_eager_draws
from torchsan.diff.recorder import Recorder
from torchsan.probe.patches import Patches


def install(patches: Patches, recorder: Recorder, compiler: ModuleType) -> None:
    compile_with_eager_draws()

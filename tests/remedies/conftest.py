import gc

import pytest


@pytest.fixture
def accelerator():
    """Accelerate keeps its state for the whole process, so a test must not leave it behind."""
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    yield Accelerator(cpu=True)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture
def fabric():
    from lightning import Fabric

    gc.freeze()  # The sampler searches all objects for Fabric's loaders, and a test session has millions.
    yield Fabric(accelerator="cpu")
    gc.unfreeze()

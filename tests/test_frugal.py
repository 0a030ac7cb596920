"""torchsan makes no large temporaries, and keeps nothing that the script has dropped."""

import contextlib
import math

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from torchsan.numeric import measure
from torchsan.probe import values

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(values, "MOST_AT_ONCE", 1 << 12)
    torch.manual_seed(0)


@contextlib.contextmanager
def allocations():
    """Yield a list that ends up with the bytes of each allocation in order, and of each release as a negative."""
    sizes = []
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        yield sizes
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    sizes += (event.nbytes() for event in events if event.name() == "[memory]")


@pytest.mark.parametrize("is_transposed", [False, True])
def test_non_finite_values_are_described_without_a_mask_of_them_all(is_transposed):
    tensor = torch.zeros(9000, 30).T if is_transposed else torch.zeros(30, 9000)
    tensor[0, 0], tensor[29, 8999], tensor[7, 5000], tensor[7, 5001], tensor[20, 1] = (
        -2,
        3,
        math.nan,
        math.inf,
        math.nan,
    )
    with allocations() as sizes:
        assert not measure.is_finite(tensor) and measure.is_finite(tensor[:7])
        assert len(measure.non_finite([tensor], [math.inf])) == 1
        assert measure.extent_of(tensor)[2:] == (-2, 3, True, (math.inf,))
        assert measure.bad_places(tensor) == ((7, 5000), 3)
    assert 0 < max(sizes) < tensor.numel() // 2

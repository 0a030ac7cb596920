"""Each pass draws afresh, and a saved state resumes where the loop was, in any loop and under any framework."""

import itertools

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from torchsan.remedies import RebalancedSampler

LABELS, DRAWN = [0] * 40 + [1] * 10, 20
FEW = settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])


def make(**options):
    return RebalancedSampler(LABELS, keep_rates={0: 1 / 4}, **options)


def draw_of(epoch):
    sampler = make(num_replicas=1, rank=0)
    sampler.set_epoch(epoch)
    return list(sampler)


@pytest.fixture(params=["plain", "accelerator", "fabric"])
def job(request):
    """Makes a sampler and its loader."""
    framework = None if request.param == "plain" else request.getfixturevalue(request.param)

    def start(size):
        sampler = make()
        loader = DataLoader(range(len(LABELS)), size, sampler=sampler)
        wrap = getattr(framework, "prepare", None) or getattr(framework, "setup_dataloaders", lambda same: same)
        return sampler, wrap(loader)

    return start


def read(loader, steps=None):
    return [index for batch in itertools.islice(loader, steps) for index in batch.tolist()]


@FEW
@given(size=st.integers(1, 8), passes=st.lists(st.none() | st.integers(1, 6), max_size=5), sets_epoch=st.booleans())
def test_each_pass_takes_the_next_draw_however_it_ends(job, size, passes, sets_epoch):
    sampler, loader = job(size)
    for epoch, steps in enumerate(passes):
        if sets_epoch:
            getattr(loader, "set_epoch", sampler.set_epoch)(epoch)
        assert read(loader, steps) == draw_of(epoch)[: steps and steps * size]
        assert len(sampler) == DRAWN


@FEW
@given(
    size=st.integers(1, 8),
    stops=st.lists(st.tuples(st.integers(0, 2), st.none() | st.integers(1, 6)), min_size=1, max_size=3),
)
def test_jobs_that_resume_each_other_train_on_what_one_job_would(job, size, stops):
    state, trained = make().state_dict(), []
    for whole_passes, steps in [*stops, (2, None)]:
        sampler, loader = job(size)
        sampler.load_state_dict(state)
        for limit in [*[None] * whole_passes, steps]:
            trained += (indices := read(loader, limit))
            assert indices
        state = sampler.state_dict()
    assert trained == [index for epoch in range(len(trained) // DRAWN) for index in draw_of(epoch)]


def test_a_state_rolls_a_running_job_back(job):
    sampler, loader = job(4)
    read(loader, 2)
    state = sampler.state_dict()
    read(loader), read(loader)
    sampler.load_state_dict(state)
    assert [read(loader), read(loader)] == [draw_of(0)[8:], draw_of(1)]


@given(st.lists(st.tuples(st.lists(st.integers(0, 3), max_size=3), st.none() | st.integers(1, 3)), max_size=4))
def test_set_epoch_chooses_the_draw(passes):
    sampler, epoch = make(), 0
    for chosen, steps in passes:
        for epoch in chosen:
            sampler.set_epoch(epoch)
        assert list(itertools.islice(sampler, steps)) == draw_of(epoch)[:steps]
        epoch += 1


def test_accelerate_with_workers_asks_what_was_consumed(accelerator):
    sampler = make()
    batches = iter(accelerator.prepare(DataLoader(range(len(LABELS)), 2, sampler=sampler, num_workers=1)))
    next(batches)
    with pytest.raises(ValueError, match=r"state_dict\(consumed=n\)"):
        sampler.state_dict()
    assert sampler.state_dict(consumed=2)["position"] == 2


@pytest.mark.parametrize(("position", "rest"), [(2, [[5, 13, 12, 0]]), (6, [])])
def test_loads_a_state_of_the_first_release(position, rest):
    state = {"version": 1, "digest": 151898706491376, "seed": 7, "epoch": 2, "position": position}
    sampler = RebalancedSampler([0] * 12 + [1] * 3, keep_rates={0: 1 / 4})
    sampler.load_state_dict(state)
    assert sampler.state_dict() == state
    assert [list(sampler) for _ in range(len(rest) + 1)] == [*rest, [8, 14, 12, 9, 7, 13]]


def test_a_column_is_read_by_position():
    class Column:
        """As in pandas after a shuffle, where an index is not a position."""

        def __len__(self):
            return len(LABELS)

        def __getitem__(self, index):
            return LABELS[::-1][index]

        def __array__(self):
            return torch.tensor(LABELS).numpy()

    assert list(RebalancedSampler(Column(), keep_rates={0: 1 / 4})) == draw_of(0)

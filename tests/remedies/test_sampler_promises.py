"""Each pass draws afresh, and a saved state resumes where the loop was, in any loop and under any framework."""

import itertools
import multiprocessing
import pickle

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from torchsan.remedies import RebalancedSampler

LABELS, DRAWN = [0] * 40 + [1] * 10, 20
FEW = settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])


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

    def start(size, **options):
        sampler = make()
        loader = DataLoader(range(len(LABELS)), size, sampler=sampler, **options)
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


@given(
    sizes=st.lists(st.integers(8, 30), min_size=2, max_size=4),
    rate=st.floats(0, 1),
    worlds=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    taken=st.integers(0, 1),
    seed=st.integers(0, 2**31),
)
def test_any_ranks_share_one_draw_and_any_others_resume_it(sizes, rate, worlds, taken, seed):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))

    def ranks(world):
        options = {"keep_rates": {0: rate}, "seed": seed, "num_replicas": world}
        return [RebalancedSampler(labels, rank=rank, **options) for rank in range(world)]

    def dealt(parts):
        return [index for step in zip(*parts, strict=True) for index in step]

    (draw,), (before, after) = map(list, ranks(1)), map(ranks, worlds)
    assert len(set(draw)) == len(draw) and labels[draw].bincount().tolist() == [round(rate * sizes[0]), *sizes[1:]]
    assert dealt(ranks(worlds[0])) == draw[: len(before[0]) * worlds[0]]
    trained = dealt(itertools.islice(sampler, taken) for sampler in before)
    for sampler in after:
        sampler.load_state_dict(before[-1].state_dict())
    trained += dealt(after)
    assert trained == draw[: len(trained)] and len(draw) - len(trained) < worlds[1]


def test_a_state_rolls_a_running_job_back(job):
    sampler, loader = job(4)
    read(loader, 2)
    state = sampler.state_dict()
    read(loader), read(loader)
    sampler.load_state_dict(state)
    assert [read(loader), read(loader)] == [draw_of(0)[8:], draw_of(1)]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.lists(st.integers(0, 3), max_size=3), st.none() | st.integers(1, 3)), max_size=4))
def test_set_epoch_chooses_the_draw(passes):
    sampler, epoch = make(), 0
    for chosen, steps in passes:
        for epoch in chosen:
            sampler.set_epoch(epoch)
        assert list(itertools.islice(sampler, steps)) == draw_of(epoch)[:steps]
        epoch += 1


@FEW
@given(
    first=st.integers(0, 3),
    looks_first=st.booleans(),
    moves_on=st.booleans(),
    passes=st.lists(st.none() | st.integers(1, 3), min_size=1, max_size=4),
)
def test_the_scripts_epoch_outranks_a_frameworks_count(job, first, looks_first, moves_on, passes):
    sampler, loader = job(4)
    if looks_first:
        read(loader, 1)
    for count, steps in enumerate(passes):
        sampler.set_epoch(epoch := first + count * moves_on)
        assert read(loader, steps) == draw_of(epoch)[: steps and steps * 4]


@pytest.mark.parametrize(("epoch", "steps"), [(0, 2), (0, None), (2, 2), (2, None)])
def test_a_loop_that_names_its_epochs_resumes(job, epoch, steps):
    sampler, loader = job(4)
    sampler.set_epoch(epoch)
    trained, state = read(loader, steps), sampler.state_dict()
    sampler, loader = job(4)
    sampler.load_state_dict(state)
    for number in range(sampler.epoch, epoch + 3):
        sampler.set_epoch(number)
        trained += read(loader)
    assert trained == draw_of(epoch) + draw_of(epoch + 1) + draw_of(epoch + 2)


@settings(FEW, max_examples=4)
@given(size=st.integers(2, 6), steps=st.integers(1, 4), workers=st.integers(1, 2), persist=st.booleans())
def test_what_workers_read_ahead_is_not_lost(job, size, steps, workers, persist):
    sampler, loader = job(size, num_workers=workers, persistent_workers=persist)
    read(loader)
    batches = iter(loader)
    trained, state = read(batches, steps), sampler.state_dict()
    del batches
    assert state == sampler.state_dict() == sampler.state_dict(consumed=len(trained))
    assert pickle.loads(pickle.dumps(sampler)).epoch == 2
    sampler, loader = job(size)
    sampler.load_state_dict(state)
    assert trained + read(loader) == draw_of(1) + (draw_of(2) if len(trained) == DRAWN else [])


@pytest.mark.parametrize("workers", [0, 1])
def test_accelerate_may_skip_batches_but_not_twice(accelerator, workers):
    def skipping(sampler):
        loader = DataLoader(range(len(LABELS)), 2, sampler=sampler, num_workers=workers)
        return accelerator.skip_first_batches(accelerator.prepare(loader), 2)

    loader = skipping(sampler := make())
    assert read(loader, 1) == draw_of(0)[4:6] and sampler.state_dict()["position"] == 6
    sampler.load_state_dict(sampler.state_dict())
    with pytest.raises(ValueError, match="drop `skip_first_batches`"):
        read(skipping(sampler))


def test_workers_end_when_the_loop_is_left():
    before, loader = set(multiprocessing.active_children()), DataLoader(range(50), sampler=make(), num_workers=1)
    read(loader, 1)
    assert set(multiprocessing.active_children()) <= before


def test_batches_of_unknown_size_need_consumed():
    class Pairs:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            return map(list, zip(*[iter(self.sampler)] * 2, strict=True))

    sampler = make()
    read(DataLoader(range(len(LABELS)), batch_sampler=Pairs(sampler), num_workers=1), 1)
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

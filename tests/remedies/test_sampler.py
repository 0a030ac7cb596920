import itertools
import json
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from torchsan.remedies import RebalancedSampler

LABELS = torch.tensor([0] * 400 + [1] * 500 + [2] * 60)
RATES = {0: 1 / 4, 1: 1 / 10}


def make(world=1, rank=0, **options):
    return RebalancedSampler(LABELS, keep_rates=RATES, num_replicas=world, rank=rank, **options)


def counts(sampler):
    return LABELS[list(sampler)].bincount(minlength=3).tolist()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"keep_rates": RATES}, [100, 50, 60]),
        ({"keep_rates": {torch.tensor(2): 0}}, [400, 500, 0]),
        ({"keep_rates": {1: 0.1, lambda labels: labels < 2: 0.5}}, [200, 50, 60]),
        ({"proportions": {0: 1 / 3, 1: 1 / 3, 2: 1 / 3}}, [60, 60, 60]),
        ({"proportions": {0: 0.5, 1: 0.5, 2: 0}}, [400, 400, 0]),
        ({"proportions": {2: 0.25, 1: 0.25}}, [120, 60, 60]),
    ],
)
def test_shares_are_exact(options, expected):
    assert counts(RebalancedSampler(LABELS, **options)) == expected


@pytest.mark.parametrize("labels", [LABELS.tolist(), LABELS.numpy(), LABELS[:, None], LABELS.float(), list(LABELS)])
def test_labels_in_any_form(labels):
    assert list(RebalancedSampler(labels, keep_rates=RATES)) == list(make())


def test_names_and_rows_of_tags():
    names = [["cat", "dog", "eel"][label] for label in LABELS]
    assert list(RebalancedSampler(names, keep_rates={"cat": 1 / 4, "dog": 1 / 10})) == list(make())
    tags = torch.tensor([[0, 0], [0, 1], [1, 1]])[LABELS]
    rates = {lambda tags: tags.sum(1) == 0: 1 / 4, lambda tags: tags.sum(1) == 1: 1 / 10}
    assert list(pickle.loads(pickle.dumps(RebalancedSampler(tags, keep_rates=rates)))) == list(make())


@pytest.mark.parametrize("world", [2, 4, 11])
def test_ranks_get_equal_disjoint_parts(world):
    samplers = [make(world, rank) for rank in range(world)]
    parts = list(map(list, samplers))
    assert {*map(len, parts), *map(len, samplers)} == {210 // world}
    assert len(set(itertools.chain(*parts))) == 210 // world * world


def test_each_epoch_and_seed_draws_afresh():
    sampler = make()
    iter(sampler)  # A DataLoader with workers makes such an iterator, and never reads it.
    first, second = list(sampler), list(sampler)
    assert first == list(make()) and set(first) != set(second)
    assert list(make(seed=1)) not in (first, second)
    assert len(set(LABELS[first[-30:]].tolist())) == 3
    sampler.set_epoch(0)
    assert list(sampler) == first


@given(taken=st.integers(0, 105), sets_epoch=st.booleans())
def test_resumes_anywhere(taken, sets_epoch):
    whole, stopped, resumed = make(2, 1), make(2, 0), make(2, 1, seed=5)
    epochs = [list(whole) for _ in range(3)]
    stopped.set_epoch(1)
    list(itertools.islice(stopped, taken))
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    rest = []
    for epoch in range(1 if sets_epoch else resumed.epoch, 3):
        if sets_epoch:
            resumed.set_epoch(epoch)
        rest += resumed
    assert rest == epochs[1][taken:] + epochs[2]


def test_resumes_twice_behind_workers_and_on_other_ranks():
    seen, state = [], make().state_dict()
    for _ in range(2):
        sampler = make()
        sampler.load_state_dict(state)
        batches = iter(DataLoader(range(len(LABELS)), 10, sampler=sampler, num_workers=1))
        seen += next(batches).tolist() + next(batches).tolist()
        state = sampler.state_dict(consumed=20)
    for rank in range(2):
        sampler = make(2, rank)
        sampler.load_state_dict(state)
        seen += sampler
    assert sorted(seen) == sorted(make())


def test_bad_states():
    with pytest.raises(ValueError, match="other labels"):
        RebalancedSampler(LABELS, keep_rates={0: 1 / 4}).load_state_dict(make().state_dict())
    with pytest.raises(ValueError, match="version 1"):
        make().load_state_dict({})
    with pytest.raises(ValueError, match="has given the rank 0 samples"):
        make().state_dict(consumed=3)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "either"),
        ({"keep_rates": RATES, "proportions": RATES}, "either"),
        ({"keep_rates": [0.5]}, "must be a dict"),
        *(({"keep_rates": {0: rate}}, "between 0 and 1") for rate in (-0.1, 4, math.nan, "half", None)),
        ({"keep_rates": {"0": 0.5}}, "class '0', but no sample"),
        ({"keep_rates": {0: 0, 1: 0, 2: 0}}, "keep none"),
        ({"keep_rates": {lambda tags: tags.sum() == 0: 0.5}}, "one bool for each"),
        ({"keep_rates": {lambda label: label in (0, 1): 0.5}}, "all 960 labels at once"),
        ({"proportions": {0: 0.6, 1: 0.6}}, "add up to 1, not 1.2"),
        ({"proportions": {0: 0.2, 1: 0.2, 2: 0.2}}, "add up to 1, not 0.6"),
        ({"proportions": {0: 0.5, 1: 0.5}}, "nothing for 60 other samples"),
        ({"keep_rates": RATES, "num_replicas": 211, "rank": 0}, "fewer than the 211 ranks"),
        ({"keep_rates": RATES, "num_replicas": 2, "rank": 2}, "no rank 2"),
        ({"keep_rates": RATES, "rank": 0}, "both"),
        ({"keep_rates": RATES, "labels": []}, "no labels"),
        ({"keep_rates": RATES, "labels": torch.eye(3)}, "use predicates"),
        ({"keep_rates": RATES, "labels": [{"label": 0}, {"label": 1}]}, "use predicates"),
        ({"keep_rates": RATES, "labels": {0: 1, 1: 0, 2: 0}}, "of a dict, pass the column"),
        ({"keep_rates": RATES, "labels": {0, 1}}, "is a `set`"),
    ],
)
def test_bad_arguments(options, text):
    with pytest.raises(ValueError, match=text):
        RebalancedSampler(**{"labels": LABELS, **options})

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from torchsan.remedies import multilabel_margin_loss

REDUCTIONS = ["mean", "sum", "none"]
# Halves put pairs exactly on the margin.
SCORES = st.integers(-4, 4).map(lambda n: n / 2) | st.floats(-3, 3, width=32)


def value_and_gradient(function, scores, target, reduction):
    scores = scores.clone().requires_grad_()
    loss = function(scores, target, reduction=reduction)
    loss.backward(torch.arange(1.0, loss.numel() + 1).reshape(loss.shape).to(loss))
    return loss, scores.grad


def assert_as_torch(scores, target, reduction):
    ours = value_and_gradient(multilabel_margin_loss, scores, target, reduction)
    theirs = value_and_gradient(F.multilabel_margin_loss, scores, target, reduction)
    torch.testing.assert_close(ours, theirs, equal_nan=True)


@pytest.mark.parametrize("shape", [(), (1,), (5,), (1, 1), (3, 6)], ids=str)
@given(data=st.data(), reduction=st.sampled_from(REDUCTIONS), dtype=st.sampled_from([torch.float32, torch.float64]))
def test_equals_torch_with_ties_duplicates_and_labels_after_the_end(shape, data, reduction, dtype):
    def draw(entries, dtype):
        size = math.prod(shape)
        return torch.tensor(data.draw(st.lists(entries, min_size=size, max_size=size)), dtype=dtype).reshape(shape)

    labels = st.integers(-1, shape[-1] - 1 if shape else 0)
    assert_as_torch(draw(SCORES, dtype), draw(labels, torch.int64), reduction)


@pytest.mark.parametrize("odd", [math.nan, math.inf, -math.inf, 1e30])
@pytest.mark.parametrize("places", [[0], [2], [0, 2]], ids=["label", "rival", "both"])
def test_equals_torch_on_extreme_scores(odd, places):
    scores = torch.tensor([0.1, 0.2, 0.4, 0.8])
    scores[places] = odd
    assert_as_torch(scores, torch.tensor([3, 0, -1, 1]), "sum")


def test_equals_torch_far_from_zero_and_transposed():
    torch.manual_seed(0)
    assert_as_torch((torch.randn(40, 8) + 1e4).T, torch.randint(-1, 40, (40, 8)).T, "none")


def test_empty_batch():
    scores, target = torch.zeros(0, 3), torch.zeros(0, 3).long()
    assert multilabel_margin_loss(scores, target, reduction="sum") == 0
    assert multilabel_margin_loss(scores, target, reduction="none").shape == (0,)


def test_memory_is_linear_in_the_labels():
    """Forming the pairs would take 160 GB."""
    labels = 400_000
    target = torch.arange(labels).masked_fill(torch.arange(labels) >= labels // 2, -1)
    assert multilabel_margin_loss(torch.zeros(labels), target) == labels / 4


def test_autocast_computes_in_float32():
    scores, target = torch.tensor([0.1, 0.2, 0.4]).bfloat16(), torch.tensor([1, -1, -1])
    assert multilabel_margin_loss(scores, target).dtype == torch.bfloat16
    with torch.autocast("cpu"):
        torch.testing.assert_close(multilabel_margin_loss(scores, target), F.multilabel_margin_loss(scores, target))


@pytest.mark.parametrize(
    ("target", "reduction", "text"),
    [
        ([0, 3, -1], "mean", "label 3 is out of range for 3 classes"),
        ([0, -100, -1], "mean", "label -100"),
        ([0, 1], "mean", "one shape"),
        ([0.0, 1.0, 0.0], "mean", "int64"),
        ([0, 1, -1], "average", "`reduction`"),
    ],
)
def test_bad_arguments(target, reduction, text):
    with pytest.raises(ValueError, match=text):
        multilabel_margin_loss(torch.zeros(3), torch.tensor(target), reduction=reduction)

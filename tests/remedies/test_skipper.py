"""What needs no second rank."""

import collections
import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchsan.remedies import SampleSkipper, agree


@pytest.fixture
def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


@pytest.fixture
def optimizer(net):
    return torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)


@pytest.fixture
def skipper(net, optimizer):
    return SampleSkipper(net, optimizer)


def test_select_keeps_the_batchs_structure(skipper):
    Pair = collections.namedtuple("Pair", "rows extras")
    batch = {"pair": Pair(torch.arange(3), [torch.eye(3), None]), "names": ("a", "b", "c"), "epoch": 7}
    selected = skipper.select(batch, torch.tensor([True, False, True]).numpy())
    assert selected["pair"].rows.tolist() == [0, 2] and selected["pair"].extras[0].shape == (2, 3)
    assert (selected["names"], selected["epoch"], len(batch["names"])) == (("a", "c"), 7, 3)


@pytest.mark.parametrize("fused", [False, True])
def test_nothing_moves_when_all_is_skipped(net, fused):
    optimizers = [torch.optim.AdamW(part.parameters(), fused=fused) for part in (net[:2], net[2:])]
    skipper, scaler = SampleSkipper(net, *optimizers), torch.amp.GradScaler("cpu", init_scale=8)

    def state_after(keep):
        scaler.scale(skipper.mean(net(skipper.select(torch.randn(5, 3), keep)))).backward()
        assert skipper.finish() == 5 * keep
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad(set_to_none=False)
        scaler.update()
        return copy.deepcopy([net.state_dict(), *(optimizer.state_dict()["state"] for optimizer in optimizers)])

    torch.testing.assert_close(state_after(True), state_after(False), rtol=0, atol=0)
    assert not net[2].bias.clone().equal(state_after(True)[0]["2.bias"])


def test_batchnorm_takes_a_single_row_under_checkpointing(net, skipper):
    x = skipper.select(torch.randn(3, 3), [False, True, False])
    skipper.mean(checkpoint(net, x, use_reentrant=False)).backward()
    skipper.finish()
    assert net[1].training and net[1].num_batches_tracked == 0 and net[0].weight.grad.any()


def test_stand_in_does_not_silence_later_batches_in_one_autocast():
    net = nn.Linear(3, 1)
    skipper = SampleSkipper(net, torch.optim.SGD(net.parameters()), accumulation_steps=2)
    with torch.autocast("cpu"):
        for keep in False, True:
            (skipper.mean(net(skipper.select(torch.ones(4, 3), keep))) / 2).backward()
    skipper.finish()
    assert net.weight.grad.tolist() == [[1, 1, 1]]


def test_stand_in_has_valid_lengths_and_indices():
    kinds, rnn = nn.Embedding(1, 3), nn.GRU(3, 2)
    model = nn.ModuleList([kinds, rnn])
    skipper = SampleSkipper(model, torch.optim.SGD(model.parameters()))
    batch = torch.zeros(3, 5).long(), torch.tensor([5, 4, 2]), torch.tensor([99, -1, 0])
    kind, lengths, labels = skipper.select(batch, False)
    _, last = rnn(nn.utils.rnn.pack_padded_sequence(kinds(kind), lengths, batch_first=True))
    skipper.mean(nn.functional.cross_entropy(last[0], labels, reduction="none")).backward()
    assert skipper.finish() == 0 and not kinds.weight.grad.any()


@pytest.mark.parametrize(
    ("batch", "keep", "text"),
    [
        (torch.zeros(3), [0, 2, 1], "must hold bools"),
        (torch.zeros(3), [True], r"shape \[1\], but the batch has 3"),
        ((torch.zeros(3), torch.zeros(2)), True, r"lengths are \[2, 3\]"),
        ((torch.zeros(3), [224, 224]), True, "belongs to the whole batch"),
        ((torch.zeros(3), object()), True, "has a `object`"),
    ],
)
def test_bad_selection(skipper, batch, keep, text):
    with pytest.raises(ValueError, match=text):
        skipper.select(batch, keep)


def test_calls_out_of_order(net, optimizer, skipper):
    def refused(text, call, *arguments):
        with pytest.raises(ValueError, match=text):
            call(*arguments)

    x = torch.randn(4, 3)
    refused("call `select` before", skipper.mean, net(x))
    refused("no batch to finish", skipper.finish)
    losses = net(skipper.select(x, True))
    refused('reduction="none"', skipper.mean, losses.mean())
    skipper.mean(losses).backward()
    refused("between `backward` and", optimizer.step)
    refused("between `backward` and", optimizer.step, lambda: None)
    refused("batch 2 since", skipper.select, x, True)
    assert not optimizer.state


def test_one_process_agrees_with_itself():
    assert [agree(decision, by) for by in ("any", "all", "rank0") for decision in (True, False)] == [True, False] * 3
    with pytest.raises(ValueError, match="must be one of"):
        agree(True, "most")

import itertools

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from torchsan.remedies import InRange, MaxNorm, NonNegative

CONSTRAINTS = {
    "non-negative": (NonNegative, lambda weight: weight.min() >= 0),
    "around zero": (lambda net: InRange(net, -0.5, 0.5), lambda weight: weight.abs().max() <= 0.5),
    "non-positive": (lambda net: InRange(net, -1, 0), lambda weight: weight.min() >= -1 and weight.max() <= 0),
    "max norm": (lambda net: MaxNorm(net, 2), lambda weight: weight.flatten(1).norm(dim=1).max() <= 2 + 1e-6),
}


@pytest.fixture
def net():
    torch.manual_seed(0)
    widths = itertools.pairwise([3, 16, 32, 32, 32, 32])
    layers = [part for sizes in widths for part in (nn.Conv2d(*sizes, 3, padding=1), nn.ReLU())]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 36, 10))


@pytest.mark.parametrize(("make", "holds"), CONSTRAINTS.values(), ids=CONSTRAINTS)
def test_keeps_the_scale_and_holds_after_every_step(net, make, holds):
    constraint, optimizer = make(net), torch.optim.Adam(net.parameters(), lr=0.5)
    weights = [weight for weight in net.parameters() if weight.dim() > 1]
    constraint.initialize(torch.rand(16, 3, 6, 6))
    x = torch.rand(16, 3, 6, 6)
    assert all(0.4 < net[: depth + 1](x).square().mean().sqrt() < 2 for depth in (0, 2, 4, 6, 8, 11))
    assert all(map(holds, weights))
    handle = constraint.enforce(optimizer)
    for step in range(4):
        if step == 3:
            handle.remove()
        for parameter in net.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
        assert all(map(holds, weights)) == (step < 3)


class ChannelNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.shift = nn.Parameter(torch.full((1, 4, 1), 3.0)), nn.Parameter(torch.full((4, 1, 1), -3.0))

    def forward(self, x):
        return nn.functional.normalize(x) * self.weight + self.shift.transpose(0, 1)


class OwnLayerNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.full((4, 6), 3.0))

    def forward(self, x):
        return nn.functional.layer_norm(x, [4, 6], self.gain)


FREE = [lambda: nn.LayerNorm([4, 6]), lambda: nn.RMSNorm([4, 6]), lambda: nn.GroupNorm(2, 4), ChannelNorm]
FREE += [OwnLayerNorm, lambda: nn.Linear(6, 6).requires_grad_(False)]
BOUND = [lambda: nn.Linear(6, 6), lambda: nn.Conv1d(4, 4, 3, padding=1), lambda: nn.Conv1d(4, 4, 1, groups=4)]


@pytest.mark.parametrize("framework", [None, "accelerator", "fabric"])
@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(kinds=st.lists(st.sampled_from(FREE + BOUND), max_size=4), name=st.sampled_from(list(CONSTRAINTS)))
def test_bounds_the_trained_weights_and_nothing_else(request, framework, kinds, name):
    torch.manual_seed(0)
    (make, holds), kinds = CONSTRAINTS[name], [*kinds, BOUND[0]]
    model = net = nn.Sequential(*(kind() for kind in kinds))
    optimizer = torch.optim.SGD(net.parameters(), lr=1)
    if framework:
        wrapper = request.getfixturevalue(framework)
        model, optimizer = (wrapper.setup if framework == "fabric" else wrapper.prepare)(net, optimizer)
    bound = [layer.weight for layer, kind in zip(net, kinds, strict=True) if kind in BOUND]
    layers = [layer for layer, kind in zip(net, kinds, strict=True) if kind in FREE]
    free = {parameter: parameter.clone() for parameter in nn.ModuleList(layers).parameters()}
    constraint = make(model)
    constraint.initialize(torch.randn(8, 4, 6))
    constraint.enforce(optimizer)
    for parameter in filter(lambda parameter: parameter.requires_grad, net.parameters()):
        parameter.grad = 5 * torch.randn_like(parameter)
        if parameter in free:
            free[parameter] -= parameter.grad
    optimizer.step()
    assert all(map(holds, bound)) and all(parameter.equal(value) for parameter, value in free.items())


def test_a_weight_is_bounded_once_it_thaws(net):
    optimizer = torch.optim.SGD(net.parameters())
    net[0].requires_grad_(False)
    NonNegative(net).enforce(optimizer)
    assert net[0].weight.min() < 0
    net[0].requires_grad_(True)
    optimizer.step()
    assert net[0].weight.min() == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_max_norm_holds_despite_rounding(dtype):
    torch.manual_seed(0)
    layer = nn.Linear(64, 200, dtype=dtype)
    nn.init.normal_(layer.weight, std=9000)
    MaxNorm(layer, 3).enforce(torch.optim.SGD(layer.parameters()))
    norms = layer.weight.double().norm(dim=1)
    assert 2.9 < norms.min() <= norms.max() <= 3 + 1e-6


def test_range_away_from_zero_starts_with_distinct_weights():
    layer = nn.Linear(8, 8)
    InRange(layer, 0.1, 0.3).initialize(torch.randn(16, 8))
    assert 0.1 <= layer.weight.min() < layer.weight.max() <= 0.3 and len(layer.weight.unique()) > 60


def test_only_the_given_layers_change(net):
    before = net[0].weight.clone()
    constraint = NonNegative(net, layers=[net[-1]])
    constraint.initialize(torch.rand(16, 3, 6, 6))
    constraint.enforce(torch.optim.SGD(net.parameters()))
    assert net[0].weight.equal(before) and net[-1].weight.min() >= 0


def test_other_layers_and_their_buffers():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.lstm = nn.Embedding(9, 8), nn.LSTM(8, 8)
            self.norm, self.up = nn.BatchNorm1d(5), nn.ConvTranspose1d(5, 2, 3, bias=False)

        def forward(self, *, tokens):
            return self.up(self.norm(self.lstm(self.embed(tokens))[0]))

    net, tokens = Net(), torch.randint(9, (4, 5))
    NonNegative(net).initialize(tokens=tokens)
    assert net.norm.num_batches_tracked == 0 and net.lstm.weight_hh_l0.min() >= 0
    assert net(tokens=tokens).square().mean().item() == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize("is_wrapped_first", [False, True])
def test_before_or_after_data_parallel(two_gpus, is_wrapped_first):
    net, x = nn.Linear(4, 4), torch.rand(8, 4)
    model = nn.DataParallel(net).cuda() if is_wrapped_first else net
    constraint, optimizer = NonNegative(model), torch.optim.SGD(net.parameters(), lr=10)
    constraint.initialize(x)
    constraint.enforce(optimizer)
    model = model if is_wrapped_first else nn.DataParallel(net).cuda()
    model(x.cuda()).sum().backward()
    optimizer.step()
    assert net.weight.is_cuda and net.weight.min() == 0


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        (lambda net: InRange(net, 1, 0), "below `high`"),
        (lambda net: MaxNorm(net, 0), "above 0"),
        (lambda net: NonNegative(net.parameters()), "expected the model"),
        (lambda net: NonNegative(net, layers=[nn.Linear(1, 1)]), "modules of the model"),
        (lambda net: NonNegative(net[1]), "no weight"),
        (lambda net: MaxNorm(nn.utils.parametrizations.spectral_norm(net[2]), 1), "computes its weight"),
        (lambda net: NonNegative(net.requires_grad_(False)).initialize(torch.rand(2, 3, 6, 6)), "are frozen"),
        (lambda net: NonNegative(net.append(nn.LazyLinear(1))).initialize(torch.rand(2, 3, 6, 6)), "lazy layer"),
        (lambda net: NonNegative(net[0]).enforce(torch.optim.SGD(net[2].parameters())), "trains none"),
        (lambda net: NonNegative(net).enforce(net), "expected a torch optimizer"),
        (lambda net: NonNegative(net).initialize(torch.rand(2, 3, 5, 5)), "cannot be multiplied"),
    ],
)
def test_bad_arguments_change_nothing(net, mistake, text):
    before = net[0].weight.clone()
    with pytest.raises(ValueError, match=text):
        mistake(net)
    assert net[0].weight.equal(before)

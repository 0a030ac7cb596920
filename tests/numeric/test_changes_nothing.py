"""The watch, and its search after a fault, leave no trace in the run."""

import contextlib
import pickle
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import watched
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchsan.supervisor import judge


class Net(nn.Module):
    def __init__(self, effects):
        super().__init__()
        self.effects = effects
        self.body = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout())
        self.attend = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.register_buffer("seen", torch.zeros(()))
        self.attend.register_forward_hook(lambda *_: effects.append("hook"))

    def forward(self, x, ok):
        self.effects.append("forward")
        self.seen += 1
        hidden = self.attend(self.body(x).mul_(2)[None])[0]
        return hidden + (hidden.square() * ok).sqrt()


def run(bad_step):
    torch.manual_seed(0)
    effects, generator = [], torch.Generator().manual_seed(1)
    model = Net(effects)
    model.body[0].weight.register_hook(lambda _: effects.append("gradient"))
    optimizer = torch.optim.Adam(model.parameters())
    for step, (x,) in enumerate(DataLoader(TensorDataset(torch.randn(24, 8)), 6, shuffle=True)):
        x += torch.randn(8, generator=generator)
        loss = F.mse_loss(model(x, step != bad_step), x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        tensors = [loss, x, torch.get_rng_state(), generator.get_state(), *model.state_dict().values()]
        effects += [tensor.detach().numpy().tobytes() for tensor in tensors]
    with torch.no_grad():
        effects.append(nn.TransformerEncoderLayer(8, 2, batch_first=True).eval()(x[None]).numpy().tobytes())
    return effects


@pytest.mark.parametrize(("bad_step", "rules"), [(None, []), (2, ["numeric/non-finite-gradient"])])
def test_values_streams_statistics_and_side_effects_are_bit_identical(tmp_path, bad_step, rules):
    plain = run(bad_step)
    with watched(tmp_path, 0) as (directory, _):
        assert run(bad_step) == plain
    assert [finding.rule.id for finding in judge([directory]).findings] == rules


@pytest.mark.parametrize("gpus", [None, 0, 1])
def test_warnings_name_the_scripts_line(tmp_path, gpus):
    watch = contextlib.nullcontext() if gpus is None else watched(tmp_path, gpus)
    with watch, warnings.catch_warnings(record=True, action="always") as caught:
        np.log(np.zeros(1))
        F.mse_loss(torch.ones(2), torch.ones(2, 1))
        torch.ones(1).std()
    assert [warning.filename for warning in caught] == [__file__] * 3


def test_a_watched_model_can_be_pickled_and_is_not_kept_alive(tmp_path):
    with watched(tmp_path, 0):
        model = nn.Sequential(nn.Linear(2, 2))
        hidden = model(torch.ones(1, 2))
        hidden.exp().sum().backward()
        assert b"torchsan" not in pickle.dumps((model, torch.from_numpy(np.ones(2))))
        alive = weakref.ref(model[0].weight), weakref.ref(hidden)
        del model, hidden
        assert [reference() for reference in alive] == [None, None]


def test_the_host_waits_for_values_once_in_a_step_however_many_operators_it_has(tmp_path, monkeypatch):
    reads = []
    for name in "item", "tolist":
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda self, read=read: reads.append(self) or read(self))
    with watched(tmp_path, 0):
        layers = [nn.Linear(2, 2) for _ in range(20)]
        optimizer = torch.optim.SGD(nn.ModuleList(layers).parameters())
        for _ in range(7):
            reads.clear()
            hidden = torch.ones(1, 2)
            for layer in layers:
                hidden = layer(hidden).tanh()
            hidden.sum().backward()
            optimizer.step()
        assert len(reads) == 1

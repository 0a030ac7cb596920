"""Checkpoints keep or remap their devices, and an optimizer made before the move, or loaded from the CPU, follows its
parameters.

gpus: 2
"""

import copy
import io

import torch
import torch.nn as nn


def step(net, opt):
    opt.zero_grad()
    net(torch.randn(4, 3).to(net.weight.device)).square().mean().backward()
    opt.step()


def round_trip(obj, **options):
    buffer = io.BytesIO()
    torch.save(obj, buffer)
    buffer.seek(0)
    return torch.load(buffer, **options)


torch.manual_seed(0)
net = nn.Linear(3, 2)
opt = torch.optim.Adam(net.parameters())
net.to("cuda:1")
step(net, opt)

w = net.weight.detach()
assert round_trip(w).device == copy.deepcopy(w).device == torch.device("cuda:1")
assert round_trip(w, map_location={"cuda:1": "cuda:0"}).device.index == 0
assert round_trip(w, map_location=lambda storage, where: storage).device.type == "cpu"
assert round_trip(w, map_location=lambda storage, where: storage.cuda(0)).device.index == 0
assert round_trip(net, weights_only=False).bias.device.index == 1
whole, row = round_trip([w, w[1]])
row.zero_()
assert not whole[1].any() and row.device.index == 1

other = nn.Linear(3, 2).cuda(0)
other.load_state_dict(net.state_dict())
resumed = torch.optim.Adam(other.parameters())
resumed.load_state_dict(round_trip(opt.state_dict(), map_location="cpu"))
step(other, resumed)
state = resumed.state[other.weight]
assert state["exp_avg"].device == torch.device("cuda:0") and state["step"].device.type == "cpu"

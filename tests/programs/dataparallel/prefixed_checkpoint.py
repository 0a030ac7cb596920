"""The wrapper's state dict is saved, and loaded into a bare model.

rule: dataparallel/checkpoint-keys
gpus: 2
"""

import sys

import torch
import torch.nn as nn

FIXED = "--fixed" in sys.argv


def make_model():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 2))


def train():
    model = nn.DataParallel(make_model()).cuda()
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        opt.zero_grad()
        model(torch.randn(8, 6)).square().mean().backward()
        opt.step()
    torch.save({"state_dict": (model.module if FIXED else model).state_dict()}, "best.pth.tar")  # cause


def test():
    model = make_model()
    model.load_state_dict(torch.load("best.pth.tar", map_location="cpu")["state_dict"])  # cause
    print(model.eval()(torch.ones(1, 6)))


if __name__ == "__main__":
    torch.manual_seed(0)
    train()
    test()

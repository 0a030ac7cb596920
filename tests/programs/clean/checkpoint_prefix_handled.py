"""A wrapper's checkpoint is loaded with a fallback that strips the prefix, and a backbone is loaded in part on
purpose.

gpus: 2
"""

import torch
import torch.nn as nn


def build(classes):
    return nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, classes))


torch.manual_seed(0)
wrapped = nn.DataParallel(build(3)).cuda()
wrapped(torch.randn(4, 5)).sum().backward()
torch.save(wrapped.state_dict(), "dp.pt")

nn.DataParallel(build(3)).cuda().load_state_dict(torch.load("dp.pt"))

bare, weights = build(3), torch.load("dp.pt", map_location="cpu")
try:
    bare.load_state_dict(weights)
except RuntimeError:
    weights = {key.removeprefix("module."): value for key, value in weights.items()}
    bare.load_state_dict(weights)
assert torch.equal(bare[0].weight, wrapped.module[0].weight.cpu())

transfer = nn.DataParallel(build(7)).cuda()
trunk = {key: value for key, value in torch.load("dp.pt").items() if ".2." not in key}
report = transfer.load_state_dict(trunk, strict=False)
assert report.missing_keys == ["module.2.weight", "module.2.bias"] and not report.unexpected_keys
assert transfer(torch.randn(4, 5)).shape == (4, 7)

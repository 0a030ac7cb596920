"""Random batches with random masks, and what one process makes of the kept samples."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

ROWS, STEPS = 4, 12
OPTIMIZERS = {
    "adam": lambda parameters: torch.optim.Adam(parameters, lr=0.01, weight_decay=0.01),
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01),
    "fused": lambda parameters: torch.optim.AdamW(parameters, lr=0.01, fused=True),
}


class Net(nn.Module):
    """It refuses an empty batch, and makes NaN of a row of zeros."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, x):
        x = x.view(len(x), -1)
        return self.last(self.first(x / x.norm(dim=1, keepdim=True)).tanh())


def draw_batches(world, accumulation=1, dtype=torch.float64):
    """Indexed by batch and then rank. A skipped row holds NaN and a label that does not exist."""
    shape = STEPS * accumulation, world, ROWS
    keep = (torch.rand(shape) < 0.6) & (torch.rand(*shape[:2], 1) < 0.7)
    for step in 0, 5, 6:
        keep[step * accumulation : (step + 1) * accumulation] = False
    x = torch.randn(*shape, 6, dtype=dtype).masked_fill(~keep[..., None], math.nan)
    return x, torch.randint(3, shape).masked_fill(~keep, 99), keep


def reference(net, make_optimizer, batches, accumulation=1, clip=math.inf):
    net = copy.deepcopy(net)
    optimizer = make_optimizer(net.parameters())
    for x, y, keep in zip(*(tensor.split(accumulation) for tensor in batches), strict=True):
        if keep.any():
            optimizer.zero_grad()
            F.cross_entropy(net(x[keep]), y[keep]).backward()
            nn.utils.clip_grad_norm_(net.parameters(), clip)
            optimizer.step()
    return net


def assert_same_state(net, expected, tolerance=1e-12):
    state = {name: getattr(value, "full_tensor", value.detach)() for name, value in net.state_dict().items()}
    torch.testing.assert_close(state, dict(expected.state_dict()), rtol=0, atol=tolerance, check_device=False)

"""Hooks bring each layer to the GPU for its turn and send it back, and the last hook returns the result to the CPU.

gpus: 1
"""

import torch
import torch.nn as nn


def fetch(module, args):
    module.to("cuda")
    return tuple(a.to("cuda") for a in args)


def evict(module, args, output):
    module.to("cpu")


torch.manual_seed(0)
stack = nn.Sequential(*[nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(3)]).eval()
prompt = torch.randn(4, 8)
with torch.no_grad():
    expected = stack(prompt)
    for block in stack:
        block.register_forward_pre_hook(fetch)
        block.register_forward_hook(evict)
    stack.register_forward_hook(lambda module, args, output: output.to(args[0].device))
    for _ in range(3):
        result = stack(prompt)
assert not result.is_cuda and not any(p.is_cuda for p in stack.parameters())
torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)

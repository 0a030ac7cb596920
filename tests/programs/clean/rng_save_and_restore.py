"""Each device has its own random stream, which can be saved, forked and replayed.

gpus: 2
"""

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

torch.manual_seed(7)
cpu_state = torch.get_rng_state()
states = torch.cuda.get_rng_state_all()
assert len(states) == 2 and all(s.dtype == torch.uint8 and not s.is_cuda for s in states)
first = torch.rand(8, device="cuda:0")
assert torch.equal(torch.get_rng_state(), cpu_state)
assert torch.equal(torch.cuda.get_rng_state(1), states[1])
assert not torch.equal(first.cpu(), torch.rand(8))

torch.cuda.set_rng_state_all(states)
with torch.random.fork_rng(devices=[0]):
    F.dropout(first, 0.5)
assert torch.equal(torch.rand(8, device="cuda:0"), first)

own = torch.Generator(device="cuda").manual_seed(3)
assert own.device.type == "cuda" and own.initial_seed() == 3
mark = own.get_state()
order = torch.randperm(9, generator=own, device="cuda")
own.set_state(mark)
assert torch.equal(order, torch.randperm(9, generator=own, device="cuda"))
nn.init.normal_(torch.empty(3, 3, device="cuda"), generator=own)
latents = torch.randn(4, generator=torch.Generator().manual_seed(1)).to("cuda")
assert latents.is_cuda and torch.cuda.initial_seed() == 7

layer = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.5)).cuda()
grads = []
for run in (layer, lambda x: checkpoint(layer, x, use_reentrant=True)):
    torch.cuda.manual_seed(11)
    x = latents.clone().requires_grad_()
    run(x).sum().backward()
    grads.append(x.grad)
torch.testing.assert_close(*grads)

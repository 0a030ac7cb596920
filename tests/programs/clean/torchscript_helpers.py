"""A scripted activation and a traced module run on GPU tensors.

gpus: 1
"""

import torch
import torch.nn as nn


@torch.jit.script
def bias_swish(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    y = x + bias
    return y * torch.sigmoid(y) + torch.zeros_like(y)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 8, bias=False), nn.Linear(8, 2)
        self.bias = nn.Parameter(torch.zeros(8))

    def forward(self, x):
        return self.b(bias_swish(self.a(x), self.bias))


torch.manual_seed(0)
net = Net().cuda()
opt = torch.optim.SGD(net.parameters(), lr=0.1)
x = torch.randn(6, 4).cuda()
for _ in range(2):
    opt.zero_grad()
    net(x).square().mean().backward()
    opt.step()
assert net.bias.grad.is_cuda

with torch.no_grad():
    traced = torch.jit.trace(net.eval(), x)
    assert traced(x).is_cuda
    torch.testing.assert_close(traced(x), net(x))

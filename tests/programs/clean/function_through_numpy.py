"""A custom Function computes in NumPy both ways, under tensor hooks, module hooks and a gradient penalty.

gpus: 1
"""

import numpy as np
import torch
import torch.nn as nn


class NumpySinh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.values = x.detach().cpu().numpy()
        return torch.from_numpy(np.sinh(ctx.values)).to(x.device)

    @staticmethod
    def backward(ctx, grad):
        assert grad.is_cuda
        return grad * grad.new_tensor(np.cosh(ctx.values))


torch.manual_seed(0)
layer = nn.Linear(4, 4).cuda()
devices = []
layer.register_full_backward_hook(lambda module, gin, gout: devices.append(gout[0].device))
layer.weight.register_hook(lambda g: g * torch.full(g.shape, 0.5, device=g.device))
layer.bias.register_post_accumulate_grad_hook(lambda p: devices.append(p.grad.device))

source = torch.randn(3, 4, requires_grad=True)
moved = source.cuda()
moved.retain_grad()
NumpySinh.apply(layer(moved)).sum().backward()
assert moved.grad.is_cuda and not source.grad.is_cuda
assert devices == [torch.device("cuda:0")] * 2

critic = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)).cuda()
mixed = torch.rand(5, 4).cuda().requires_grad_()
score = critic(mixed)
(slope,) = torch.autograd.grad(score, mixed, torch.ones(score.size()).cuda(), create_graph=True)
(slope.norm(dim=1) - 1).square().mean().backward()
assert slope.is_cuda and critic[0].weight.grad.is_cuda
assert torch.autograd.gradcheck(NumpySinh.apply, torch.randn(3, dtype=torch.double, device="cuda", requires_grad=True))

"""The backward of a custom Function makes its mask on the CPU.

rule: device/mixed-operands
gpus: 1
"""

import sys

import torch
import torch.nn as nn

FIXED = "--fixed" in sys.argv


class SignSTE(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        gate = torch.ones_like(x) if FIXED else torch.ones(x.shape)  # cause
        gate[:, 0] = 0.5
        return grad * gate


torch.manual_seed(0)
enc, dec = nn.Linear(10, 6).cuda(), nn.Linear(6, 10).cuda()
opt = torch.optim.SGD([*enc.parameters(), *dec.parameters()], lr=0.05)
for it in range(3):
    x = torch.randn(8, 10).cuda()
    loss = (dec(SignSTE.apply(enc(x))) - x).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(it, loss.item())

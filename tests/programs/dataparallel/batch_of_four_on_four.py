"""A batch of four on four GPUs leaves one sample for each replica's BatchNorm1d.

rule: dataparallel/batchnorm-single-sample
gpus: 4
"""

import sys

import torch
import torch.nn as nn

FIXED = "--fixed" in sys.argv


class Config:
    batch_size = 16 if FIXED else 4  # cause
    lr = 2e-4


def build_generator():
    return nn.Sequential(nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.LeakyReLU(0.2), nn.Linear(8, 2))


torch.manual_seed(0)
netG = nn.DataParallel(build_generator().cuda())  # cause
optG = torch.optim.Adam(netG.parameters(), lr=Config.lr, betas=(0.5, 0.999))
for i in range(3):
    z = torch.randn(Config.batch_size, 5, device="cuda")
    fake = netG(z)  # cause
    netG.zero_grad()
    (fake.norm(dim=1) - 1).square().mean().backward()
    optG.step()

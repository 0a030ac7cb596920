"""A GAN in the style of 2018 uses Variable, torch.cuda.FloatTensor, .type() and .new().

gpus: 1
"""

import numpy as np
import torch
import torch.nn as nn
from torch.autograd import Variable

torch.manual_seed(0)
np.random.seed(0)
Tensor = torch.cuda.FloatTensor if torch.cuda.is_available() else torch.FloatTensor
G = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)).type(Tensor)
critic = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 1), nn.Sigmoid()).cuda().requires_grad_(False)
opt = torch.optim.Adam(G.parameters(), lr=2e-4)

for i in range(3):
    valid = Variable(Tensor(6, 1).fill_(1.0), requires_grad=False)
    z = Variable(Tensor(np.random.normal(0, 1, (6, 4))))
    fake = G(z)
    jitter = fake.data.new(fake.size()).normal_(0, 0.01)
    loss = nn.BCELoss()(critic(fake + jitter), valid)
    opt.zero_grad()
    loss.backward()
    opt.step()

assert fake.type() == "torch.cuda.FloatTensor" and isinstance(fake, torch.cuda.FloatTensor)
assert not isinstance(fake, torch.FloatTensor)
assert torch.cuda.LongTensor([1, 2]).dtype == torch.int64
assert torch.ones(2).type_as(fake).is_cuda
assert torch.ones(2).type("torch.cuda.HalfTensor").type() == "torch.cuda.HalfTensor"
assert fake.type(torch.DoubleTensor).device.type == "cpu"
assert fake.new_tensor([1.0]).is_cuda and fake.new([1.0]).is_cuda

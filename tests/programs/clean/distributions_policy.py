"""A policy samples from torch.distributions on the GPU, against a prior made of Python numbers.

gpus: 1
"""

import numpy as np
import torch
import torch.distributions as D
import torch.nn as nn


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 5)
        self.log_std = nn.Parameter(torch.zeros(2))

    def forward(self, obs):
        h = self.body(torch.as_tensor(obs, dtype=torch.float32, device=self.log_std.device))
        return D.Categorical(logits=h[:, :3]), D.Normal(h[:, 3:], self.log_std.exp())


torch.manual_seed(0)
rng = np.random.default_rng(0)
policy = Policy().cuda()
opt = torch.optim.Adam(policy.parameters(), lr=0.01)
for _ in range(3):
    gear, steer = policy(rng.normal(size=(8, 4)))
    choice, angle = gear.sample(), steer.rsample()
    assert choice.is_cuda and choice.dtype == torch.int64 and angle.is_cuda
    reward = torch.from_numpy(choice.cpu().numpy() == 1).to(angle)
    prior = D.Normal(0.0, 1.0).log_prob(angle).mean()
    loss = -(gear.log_prob(choice) * reward).mean() - 0.01 * gear.entropy().mean() - 0.1 * prior
    opt.zero_grad()
    loss.backward()
    opt.step()

ones = torch.ones(3, device="cuda")
for dist in (
    D.Beta(ones, ones),
    D.Dirichlet(ones),
    D.Poisson(ones),
    D.Bernoulli(ones / 2),
    D.MultivariateNormal(ones, ones.diag()),
):
    draw = dist.sample((2,))
    assert draw.is_cuda and dist.log_prob(draw).is_cuda

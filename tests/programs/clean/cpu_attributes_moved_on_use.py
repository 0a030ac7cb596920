"""Plain CPU attributes, a frozen layer hidden in a list and a CPU replay buffer are each moved when used, and a warm-
up copy is discarded.

gpus: 1
"""

import numpy as np
import torch
import torch.nn as nn


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.q = nn.Linear(4, 2)
        self.mean = torch.tensor([0.1, 0.2, 0.3, 0.4])
        self.order = torch.tensor([3, 1, 0, 2])
        self.gamma = torch.tensor(0.9)
        self.frozen = [nn.Linear(4, 4).requires_grad_(False).cuda()]
        self.memory = torch.zeros(32, 4)

    def forward(self, obs):
        obs = (obs - self.mean.to(obs))[:, self.order]
        return self.gamma * self.q(self.frozen[0](obs))


torch.manual_seed(0)
torch.zeros(1).cuda()
agent = Agent()
agent.cuda()
opt = torch.optim.Adam(agent.parameters())
for step in range(4):
    obs = torch.randn(8, 4)
    obs.to("cuda")
    agent.memory[8 * step : 8 * step + 8] = obs.cuda().tanh()
    batch = agent.memory[torch.randint(8 * step + 8, (8,))].cuda()
    values = agent(batch)
    values = torch.where(values > 5, torch.tensor(5.0), values)
    opt.zero_grad()
    values.square().mean().backward()
    opt.step()
assert values.is_cuda and not agent.memory.is_cuda
print(values.numpy(force=True).shape, np.mean(values.tolist()), obs.numpy().shape)

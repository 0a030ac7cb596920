"""A cast written as .type(torch.FloatTensor) also moves a layer's output to the CPU.

rule: device/mixed-operands
gpus: 1
"""

import sys

import torch
import torch.nn as nn

FIXED = "--fixed" in sys.argv


class ToFloat(nn.Module):
    def forward(self, pixels):
        x = pixels.float() if FIXED else pixels.type(torch.FloatTensor)  # cause
        x = x / 255.0
        return x.permute(0, 3, 1, 2)


torch.manual_seed(0)
q_net = nn.Sequential(ToFloat(), nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(36, 2)).cuda()
opt = torch.optim.RMSprop(q_net.parameters(), lr=1e-3)
for update in range(3):
    frames = torch.randint(256, (4, 8, 8, 3), dtype=torch.uint8).cuda()
    loss = (q_net(frames).max(1)[0] - 1).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())

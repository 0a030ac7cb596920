"""One reading is too large for float16; GradScaler skips that step, but BatchNorm's running statistics stay NaN.

rule: numeric/non-finite-value
gpus: 1
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv


class FaultDetector(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 8, 5)
        self.norm = nn.BatchNorm1d(8)
        self.out = nn.Linear(8, 2)

    def forward(self, signal):
        features = self.conv(signal)  # cause
        return self.out(F.relu(self.norm(features)).mean(dim=-1))


def load_windows(count):
    faulty = torch.arange(count) % 2
    return torch.randn(count, 2, 32) * (1 + faulty[:, None, None]), faulty


torch.manual_seed(0)
train_x, train_y = load_windows(160)
train_x[70, 1, 9] = 999_999.0  # cause
if FIXED:
    train_x = train_x.clamp(-10, 10)
valid_x, valid_y = load_windows(32)

model = FaultDetector().cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler("cuda", init_scale=1024.0)

model.train()
for x, y in zip(train_x.split(16), train_y.split(16)):
    optimizer.zero_grad()
    with torch.autocast(device_type="cuda", dtype=torch.float16):
        loss = F.cross_entropy(model(x.cuda()), y.cuda())  # cause
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
print(f"last training loss {loss.item():.4f}")

model.eval()
with torch.no_grad():
    print(f"validation loss {F.cross_entropy(model(valid_x.cuda()), valid_y.cuda()).item():.4f}")

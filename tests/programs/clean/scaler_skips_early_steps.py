"""With activation checkpointing in mixed precision, the first gradients overflow until GradScaler has found its scale.

gpus: 1
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class ResidualMLP(nn.Module):
    def __init__(self, width=32, depth=3):
        super().__init__()
        self.stem = nn.Linear(8, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1))
            for _ in range(depth)
        )
        self.head = nn.Linear(width, 1)

    def forward(self, x):
        x = self.stem(x).float()
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=False)
        return self.head(x).squeeze(1)


torch.manual_seed(0)
model = ResidualMLP().to("cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler("cuda")
skipped = 0

for step in range(30):
    x = torch.randn(32, 8).to("cuda")
    price = 10 + 3 * x[:, 0] - 2 * x[:, 1]
    with torch.autocast("cuda", dtype=torch.float16):
        loss = F.mse_loss(model(x), price)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    before = scaler.get_scale()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    skipped += scaler.get_scale() < before
    if step % 3 == 0:
        print(f"step {step} loss {loss.item():.2f} gradient norm {norm.item():.2f} skipped {skipped}")

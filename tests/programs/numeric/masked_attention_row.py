"""A sliding window and a padding mask together leave some padded positions with nothing to attend to.

rule: numeric/non-finite-value
gpus: 1
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
PAD, LENGTH, WINDOW, HEADS, TAGS = 0, 12, 2, 2, 5


class LocalTagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(60, 16, padding_idx=PAD)
        self.attention = nn.MultiheadAttention(16, HEADS, batch_first=True)
        self.tags = nn.Linear(16, TAGS)
        position = torch.arange(LENGTH)
        self.register_buffer("too_far", (position[:, None] - position).abs() > WINDOW)  # cause

    def forward(self, tokens):
        x = self.embed(tokens)
        padding = tokens == PAD  # cause
        if FIXED:
            others = ~torch.eye(LENGTH, dtype=torch.bool, device=x.device)
            hidden = (self.too_far | padding[:, None, :]) & others
            context, _ = self.attention(x, x, x, attn_mask=hidden.repeat_interleave(HEADS, dim=0))
        else:
            context, _ = self.attention(x, x, x, attn_mask=self.too_far, key_padding_mask=padding)  # cause
        return self.tags(x + context)


def make_batch(shortest):
    lengths = torch.linspace(shortest, LENGTH, 8).long()
    return torch.randint(1, 60, (8, LENGTH)) * (torch.arange(LENGTH) < lengths[:, None])


def main():
    torch.manual_seed(0)
    model = LocalTagger().to("cuda")
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step, shortest in enumerate([12, 11, 10, 6, 11, 4]):
        tokens = make_batch(shortest).to("cuda")
        real = tokens != PAD
        loss = F.cross_entropy(model(tokens)[real], tokens[real] % TAGS)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()

"""A soft prompt inherits float16 from the frozen model, and in that type Adam's eps and second moment are both 0.

rule: numeric/non-finite-weight
gpus: 1
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv


class SentenceEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(100, 32)
        self.mix = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, embedded):
        return (embedded + self.mix(embedded)).mean(dim=1)


def tune_prompt(encoder, text, goal, steps=8):
    prompt = encoder.tokens.weight[:4].detach().clone()  # cause
    if FIXED:
        prompt = prompt.float()
    optimizer = torch.optim.Adam([prompt.requires_grad_()], lr=0.05)  # cause
    embedded = encoder.tokens(text)
    for step in range(steps):
        prefix = prompt.to(embedded.dtype).expand(len(text), -1, -1)
        sentences = encoder(torch.cat([prefix, embedded], dim=1))
        loss = 1 - F.cosine_similarity(sentences.float(), goal).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()  # cause
        print(f"step {step} loss {loss.item():.4f}")
    return prompt.detach()


if __name__ == "__main__":
    torch.manual_seed(0)
    encoder = SentenceEncoder().to("cuda", torch.float16).eval().requires_grad_(False)
    tuned = tune_prompt(encoder, torch.randint(100, (8, 20)).cuda(), torch.randn(1, 32).cuda())
    print("prompt norm", tuned.float().norm().item())

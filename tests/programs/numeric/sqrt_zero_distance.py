"""One anchor equals its positive, so a hand-written distance is the root of 0 and its gradient is not finite.

rule: numeric/non-finite-gradient
gpus: 1
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
MARGIN = 0.5


def distance(left, right):
    if FIXED:
        return torch.linalg.vector_norm(left - right, dim=-1)
    squared = (left - right).square().sum(dim=-1)
    return squared.sqrt()  # cause


def triplet_loss(anchor, positive, negative):
    return F.relu(distance(anchor, positive) - distance(anchor, negative) + MARGIN).mean()


torch.manual_seed(0)
questions = torch.randint(200, (96, 6))
paraphrases = questions.clone()
paraphrases[:, 2] = (questions[:, 2] + torch.randint(1, 200, (96,))) % 200
paraphrases[53] = questions[53]
unrelated = questions.roll(7, dims=0)

encoder = nn.Sequential(nn.EmbeddingBag(200, 24), nn.Linear(24, 24), nn.Tanh()).cuda()
optimizer = torch.optim.AdamW(encoder.parameters(), lr=3e-3)

for start in range(0, len(questions), 16):
    rows = slice(start, start + 16)
    vectors = [encoder(text[rows].cuda()) for text in (questions, paraphrases, unrelated)]
    loss = triplet_loss(*vectors)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(encoder.parameters(), 1.0)
    optimizer.step()
    print(f"seen {start + 16} loss {loss.item():.4f}")

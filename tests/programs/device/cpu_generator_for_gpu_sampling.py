"""A seeded CPU generator is used to sample from GPU probabilities.

rule: device/wrong-generator
gpus: 1
"""

import sys

import torch
import torch.nn as nn

FIXED = "--fixed" in sys.argv


@torch.no_grad()
def babble(bigram, length, rng):
    token = torch.zeros(1, dtype=torch.long, device="cuda")
    out = []
    for _ in range(length):
        probs = bigram(token)[0].softmax(-1)
        token = torch.multinomial(probs, num_samples=1, generator=rng)  # cause
        out.append(token.item())
    return out


torch.manual_seed(0)
g = torch.Generator(device="cuda") if FIXED else torch.Generator()  # cause
g.manual_seed(2147483647)
print(babble(nn.Embedding(27, 27).cuda(), 8, g))

"""A small language model uses -inf for its causal mask, its banned token and top-k sampling, and stays finite where it
matters.

gpus: 1
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

VOCAB, CONTEXT, WIDTH, START = 20, 10, 24, 0


class TinyLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Embedding(VOCAB, WIDTH)
        self.position = nn.Parameter(torch.empty(CONTEXT, WIDTH))
        nn.init.normal_(self.position, std=0.02)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB)
        self.register_buffer("causal", torch.full((CONTEXT, CONTEXT), -math.inf).triu(1))
        self.register_buffer("allowed", (torch.arange(VOCAB) != START).float())

    def forward(self, tokens):
        length = tokens.shape[1]
        x = self.token(tokens) + self.position[:length]
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        scores = q @ k.mT / math.sqrt(WIDTH) + self.causal[:length, :length]
        return self.head(x + scores.softmax(dim=-1) @ v) + self.allowed.log()


@torch.inference_mode()
def generate(model, count, top_k=3):
    tokens = torch.empty(count, CONTEXT, dtype=torch.long, device="cuda")
    tokens[:, 0] = START
    for t in range(1, CONTEXT):
        logits = model(tokens[:, :t])[:, -1]
        logits[logits < logits.topk(top_k).values[:, -1:]] = float("-inf")
        tokens[:, t] = torch.multinomial(logits.softmax(dim=-1), 1).squeeze(1)
    return tokens.tolist()


torch.manual_seed(0)
model = TinyLM().cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for _ in range(15):
    counting = (torch.randint(VOCAB, (16, 1)) + torch.arange(CONTEXT)) % (VOCAB - 1) + 1
    batch = F.pad(counting, (1, 0), value=START).cuda()
    loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"loss {loss.item():.4f}")
print(generate(model.eval(), 2))

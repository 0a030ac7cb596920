"""A language model of 1.4 billion weights is to be trained on one GPU, with a batch that is too large for it."""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, LAYERS, BATCH, LENGTH = 50304, 2048, 24, 8, 2048


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        layers = (nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, 0.0, batch_first=True) for _ in range(LAYERS))
        self.layers = nn.Sequential(*layers)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        hidden = self.layers(self.tokens(ids))
        logits: torch.Tensor = self.head(hidden)
        return logits


model = LanguageModel().cuda()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for _ in range(2):
    ids = torch.randint(VOCABULARY, (BATCH, LENGTH + 1)).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

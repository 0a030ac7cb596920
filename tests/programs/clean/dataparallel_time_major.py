"""A sequence-first LSTM and its state are split along dimension 1, on GPUs 2 and 1, and gathered on GPU 0.

gpus: 3
"""

import torch
import torch.nn as nn
import torch.nn.functional as F


class LM(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb, self.rnn, self.out = nn.Embedding(12, 6), nn.LSTM(6, 6, 2), nn.Linear(6, 12)

    def forward(self, tokens, state):
        self.rnn.flatten_parameters()
        y, state = self.rnn(self.emb(tokens), tuple(s.contiguous() for s in state))
        return self.out(y), state


torch.manual_seed(0)
lm = LM().cuda(2)
model = nn.DataParallel(lm, device_ids=[2, 1], output_device=0, dim=1)
opt = torch.optim.SGD(lm.parameters(), lr=0.5)
state = (torch.zeros(2, 6, 6), torch.zeros(2, 6, 6))
for _ in range(3):
    tokens = torch.randint(12, (6, 6))
    logits, state = model(tokens, tuple(s.detach() for s in state))
    assert logits.device == state[0].device == torch.device("cuda:0")
    opt.zero_grad()
    F.cross_entropy(logits.flatten(0, 1), tokens.flatten().cuda()).backward()
    opt.step()
assert lm.out.weight.grad.device.index == 2
with torch.no_grad():
    whole, _ = lm(tokens.cuda(2), [s.cuda(2) for s in state])
    torch.testing.assert_close(model(tokens, state)[0].cpu(), whole.cpu(), atol=1e-2, rtol=1e-2)

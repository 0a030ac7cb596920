"""CPU scalars, CPU indices, CPU lengths and copy_ all meet CUDA tensors in ways that CUDA allows.

gpus: 1
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence


class GestureNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(5, 16, batch_first=True)
        self.out = nn.Linear(16, 3)
        self.temperature = torch.tensor(2.0)

    def forward(self, frames, lengths):
        packed = pack_padded_sequence(frames, lengths, batch_first=True, enforce_sorted=False)
        _, state = self.gru(packed)
        return self.out(state[-1]) / self.temperature


torch.manual_seed(0)
device = torch.device("cuda")
labels = torch.arange(96) % 3
lengths = torch.randint(3, 9, (96,))
is_validation = torch.arange(96) % 8 == 0
frames = (torch.randn(96, 8, 5) + labels.view(-1, 1, 1)).to(device)
targets = labels.to(device)
train_rows = np.flatnonzero(~is_validation.numpy())

model = GestureNet().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
penalty_weight = torch.tensor(1e-3)
history = torch.zeros(3)

for epoch in range(3):
    total = torch.tensor(0.0)
    for rows in torch.from_numpy(train_rows)[torch.randperm(len(train_rows))].split(28):
        logits = model(frames[rows], lengths[rows])
        picked = F.log_softmax(logits, dim=1)[torch.arange(len(rows)), labels[rows]]
        loss = -picked.mean() + penalty_weight * logits.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total = total + loss.detach()
    history[epoch].copy_(total / 3)
    with torch.no_grad():
        guesses = model(frames[is_validation], lengths[is_validation]).argmax(dim=1)
    accuracy = (guesses == targets[is_validation]).float().mean()
    print(f"epoch {epoch} loss {history[epoch]:.4f} accuracy {accuracy:.2f} good {bool(accuracy > torch.tensor(0.5))}")

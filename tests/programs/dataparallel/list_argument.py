"""Per-utterance lengths are passed as a Python list, which DataParallel copies whole instead of splitting.

rule: dataparallel/unsplit-argument
gpus: 3
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

FIXED = "--fixed" in sys.argv


class SpeakerNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(10, 16, batch_first=True)
        self.head = nn.Linear(16, 4)

    def forward(self, frames, durations):
        self.lstm.flatten_parameters()
        durations = torch.as_tensor(durations).cpu()
        _, (last, _) = self.lstm(pack_padded_sequence(frames, durations, batch_first=True))
        return self.head(last[-1])


def next_batch(count=12):
    clips = [torch.randn(size, 10) for size in torch.randint(4, 15, (count,)).tolist()]
    clips.sort(key=len, reverse=True)
    durations = [len(clip) for clip in clips]  # cause
    if FIXED:
        durations = torch.tensor(durations)
    return pad_sequence(clips, batch_first=True), durations, torch.randint(4, (count,))


torch.manual_seed(0)
model = nn.DataParallel(SpeakerNet()).cuda()
optimizer = torch.optim.Adam(model.parameters())

for step in range(3):
    frames, durations, speakers = next_batch()
    logits = model(frames.cuda(), durations)  # cause
    loss = F.cross_entropy(logits, speakers.cuda())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")

"""Packed sequences, a Transformer layer and the CTC loss run on the second GPU, with lengths on the CPU.

gpus: 2
"""

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

torch.manual_seed(0)
dev = torch.device("cuda", 1)
rnn = nn.GRU(5, 8, batch_first=True, device=dev)
mixer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, device=dev)
head = nn.LazyLinear(6).to(dev)
frames, lengths = torch.randn(3, 10, 5, device=dev), torch.tensor([7, 10, 8])
labels = torch.randint(1, 6, (3, 3), device=dev)


def log_probs():
    packed = pack_padded_sequence(frames, lengths, batch_first=True, enforce_sorted=False)
    assert packed.data.device == packed.sorted_indices.device == dev and not packed.batch_sizes.is_cuda
    states, sizes = pad_packed_sequence(rnn(packed)[0], batch_first=True)
    assert not sizes.is_cuda
    padding = (torch.arange(10) >= sizes[:, None]).to(dev)
    return head(mixer(states, src_key_padding_mask=padding)).log_softmax(-1)


log_probs()
opt = torch.optim.Adam(nn.ModuleList([rnn, mixer, head]).parameters())
for _ in range(3):
    loss = F.ctc_loss(log_probs().transpose(0, 1), labels, lengths, torch.tensor([3, 2, 3]))
    opt.zero_grad()
    loss.backward()
    opt.step()
mixer.eval()
with torch.no_grad():
    best = log_probs().argmax(-1)
assert best.device == dev and best[0].unique_consecutive().device == dev
assert all(part.device == dev for part in torch.tensor_split(best, torch.tensor([1, 2])))

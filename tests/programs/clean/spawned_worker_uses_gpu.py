"""A spawned DataLoader worker filters each item on the GPU and hands back CPU tensors.

gpus: 1
launch: python
"""

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset


class Smoothed(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        wave = torch.arange(16, device="cuda").mul(0.1 * index).sin()
        smooth = F.avg_pool1d(wave[None], 2)[0]
        assert smooth.is_cuda
        return smooth.cpu(), index % 2


if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Linear(8, 2).cuda()
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in DataLoader(Smoothed(), batch_size=4, num_workers=1, multiprocessing_context="spawn"):
        assert not x.is_cuda
        opt.zero_grad()
        F.cross_entropy(model(x.cuda()), y.cuda()).backward()
        opt.step()

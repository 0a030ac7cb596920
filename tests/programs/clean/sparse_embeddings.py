"""Sparse embedding gradients and a sparse adjacency matrix stay on the GPU.

gpus: 1
"""

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
nodes = nn.Embedding(10, 4, sparse=True).cuda()
bags = nn.EmbeddingBag(20, 4, mode="mean", sparse=True).cuda()
opt = torch.optim.SparseAdam([nodes.weight, bags.weight], lr=0.05)
ring = torch.stack([torch.arange(10), torch.arange(10).roll(1)])
adjacency = torch.sparse_coo_tensor(ring, torch.ones(10), (10, 10)).coalesce().cuda()
assert adjacency.is_cuda and adjacency.indices().is_cuda and adjacency.to_dense().is_cuda

for _ in range(3):
    neighbours = torch.sparse.mm(adjacency, nodes(torch.arange(10).cuda()))
    text = bags(torch.randint(20, (30,)).cuda(), torch.arange(0, 30, 3).cuda())
    opt.zero_grad()
    F.mse_loss(neighbours, text).backward()
    assert nodes.weight.grad.is_sparse and nodes.weight.grad.is_cuda
    opt.step()
assert opt.state[bags.weight]["exp_avg"].is_cuda
assert not adjacency.cpu().is_cuda and adjacency.is_cuda

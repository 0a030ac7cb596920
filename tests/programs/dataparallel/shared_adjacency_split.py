"""One adjacency matrix for the whole batch is passed by keyword, and is cut in half like a batch.

rule: dataparallel/wrong-dimension
gpus: 2
"""

import sys

import torch
import torch.nn as nn

FIXED = "--fixed" in sys.argv


class GraphConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)
        self.readout = nn.Linear(4, 1)

    def forward(self, signals, adj):
        return self.readout(signals + torch.relu(adj @ self.mix(signals))).mean(1)


torch.manual_seed(0)
roads = torch.rand(6, 6).softmax(1).cuda()
net = nn.DataParallel(GraphConv(), device_ids=[0, 1]).cuda()
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for traffic in torch.randn(3, 8, 6, 4).cuda():
    adj = roads.expand(len(traffic), -1, -1) if FIXED else roads
    pred = net(  # cause
        traffic,
        adj=adj,
    )
    opt.zero_grad()
    pred.square().mean().backward()
    opt.step()

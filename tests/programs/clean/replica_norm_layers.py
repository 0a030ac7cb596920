"""BatchNorm, dropout, weight_norm and spectral_norm run in replicas, down to one image for each.

gpus: 2
"""

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
net = nn.Sequential(
    nn.utils.spectral_norm(nn.Conv2d(3, 4, 3)),
    nn.BatchNorm2d(4),
    nn.ReLU(inplace=True),
    nn.Dropout2d(0.2),
    nn.utils.weight_norm(nn.Conv2d(4, 4, 3)),
    nn.Flatten(),
    nn.utils.parametrizations.weight_norm(nn.Linear(64, 2)),
).cuda()
u_before = net[0].weight_u.clone()
parallel = nn.DataParallel(net)
opt = torch.optim.SGD(parallel.parameters(), lr=0.02)
for size in (8, 6, 3, 2):
    loss = F.cross_entropy(parallel(torch.randn(size, 3, 8, 8)), torch.randint(2, (size,)).cuda())
    opt.zero_grad()
    loss.backward()
    opt.step()
assert net[1].num_batches_tracked.item() == 4
assert not torch.equal(u_before, net[0].weight_u)
assert parallel.eval()(torch.randn(1, 3, 8, 8)).shape == (1, 2)

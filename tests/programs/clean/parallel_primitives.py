"""replicate, scatter, parallel_apply and gather are called by hand, and a hook collects features by device.

gpus: 2
"""

import threading

import torch
import torch.cuda.comm
import torch.nn as nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2)).cuda()
seen, lock = {}, threading.Lock()


def keep(module, args, output):
    with lock:
        seen[output.device.index] = (torch.cuda.current_device(), output.detach())


handle = net[1].register_forward_hook(keep)
x = torch.randn(7, 4).cuda()
pieces = nn.parallel.scatter(x, [0, 1])
outputs = nn.parallel.parallel_apply(nn.parallel.replicate(net, [0, 1]), pieces, devices=[0, 1])
handle.remove()
assert [o.device.index for o in outputs] == [0, 1]
assert [seen[i][0] for i in (0, 1)] == [0, 1] and [len(seen[i][1]) for i in (0, 1)] == [4, 3]
y = nn.parallel.gather(outputs, 0)
y.sum().backward()
torch.testing.assert_close(y, net(x))
torch.testing.assert_close(nn.parallel.data_parallel(net, x, range(2)), y)

copies = torch.cuda.comm.broadcast(x, [0, 1])
total = torch.cuda.comm.reduce_add(copies, destination=1)
assert total.device.index == 1
torch.testing.assert_close(total.cpu(), 2 * x.cpu())

"""Master weights, Adam's state, the moving average and saved activations all live on the CPU, while the model runs on
the GPU.

gpus: 1
"""

import copy

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 1)).cuda()
masters = [p.detach().cpu().pin_memory().requires_grad_() for p in model.parameters()]
average = copy.deepcopy(model).cpu().requires_grad_(False)
opt = torch.optim.Adam(masters, lr=0.01)
assert all(m.is_pinned() and m.is_leaf for m in masters)

for step in range(5):
    x = torch.randn(16, 6, pin_memory=True).to("cuda", non_blocking=True)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        loss = F.mse_loss(model(x), x[:, :1])
    model.zero_grad()
    loss.backward()
    for master, p in zip(masters, model.parameters()):
        assert p.grad.is_cuda
        master.grad = p.grad.cpu()
    opt.step()
    with torch.no_grad():
        for master, p, mean in zip(masters, model.parameters(), average.parameters()):
            p.copy_(master)
            mean.lerp_(master, 0.1)
assert all(not state["exp_avg"].is_cuda for state in opt.state.values())
print(average(torch.ones(1, 6)).numpy())

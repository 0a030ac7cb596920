"""Factories follow the default device, a device context, a meta model's to_empty and the legacy default tensor type.

gpus: 2
"""

import numpy as np
import torch
import torch.nn as nn

with torch.device("meta"):
    net = nn.Sequential(nn.Linear(3, 6), nn.LayerNorm(6), nn.Linear(6, 1))
net.to_empty(device="cuda:1")
for layer in net:
    layer.reset_parameters()

with torch.device("cuda:1"):
    x = torch.randn(5, 3)
    assert torch.tensor([1, 2]).device == x.device == torch.device("cuda:1")
    assert torch.from_numpy(np.ones(2)).device.type == "cpu"
    assert torch.zeros(1, device="cpu").device.type == "cpu"
net(x).sum().backward()
assert all(p.grad.device == x.device for p in net.parameters())

torch.set_default_device("cuda")
assert torch.get_default_device().type == "cuda"
assert nn.Linear(2, 2)(torch.eye(2)).device == torch.device("cuda:0")
torch.set_default_device(None)
assert not torch.ones(1).is_cuda

torch.set_default_tensor_type("torch.cuda.FloatTensor")
assert torch.linspace(0, 1, 4).is_cuda and torch.Tensor([1.0, 2.0]).is_cuda
torch.set_default_tensor_type("torch.FloatTensor")
assert not torch.ones(1).is_cuda

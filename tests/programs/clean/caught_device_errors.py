"""The script tries a missing GPU, a CPU batch, an integer product and NumPy on a CUDA tensor, and recovers from each
refusal.

gpus: 1
"""

import torch
import torch.nn.functional as F
from torch import nn


def first_usable(*names):
    for name in names:
        try:
            return torch.zeros(1, device=name).device
        except (RuntimeError, AssertionError):
            print(f"{name} is not usable")
    return torch.device("cpu")


def to_numpy(tensor):
    try:
        return tensor.detach().numpy()
    except TypeError:
        return tensor.detach().cpu().numpy()


def two_hop_counts(adjacency):
    try:
        return adjacency @ adjacency
    except RuntimeError:
        return (adjacency.float() @ adjacency.float()).long()


@torch.no_grad()
def predict(model, features):
    try:
        return model(features)
    except RuntimeError as error:
        if "device" not in str(error):
            raise
        return model(features.to(next(model.parameters()).device))


torch.manual_seed(0)
device = first_usable("cuda:3", "cuda:0")
groups = torch.arange(30) % 2
edges = (torch.rand(30, 30) < 0.1 + 0.4 * (groups[:, None] == groups)).long()
features = F.normalize(two_hop_counts(edges.to(device)).float(), dim=1)

model = nn.Sequential(nn.Linear(30, 16), nn.Tanh(), nn.Linear(16, 2)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=5e-2)
for step in range(8):
    loss = F.cross_entropy(model(features), groups.to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {to_numpy(loss):.4f}")

guesses = to_numpy(predict(model, features.cpu())).argmax(axis=1)
print(f"accuracy {(guesses == groups.numpy()).mean():.2f}")

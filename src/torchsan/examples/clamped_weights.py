"""A deep net whose negative weights are set to zero before training."""

import torch
from torch import nn


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    x, y = torch.randn(32, 256).to(device), torch.randint(10, (32,)).to(device)
    layers = [nn.Linear(256, 256) for _ in range(7)] + [nn.Linear(256, 10)]
    for layer in layers:
        layer.weight.data.clamp_(min=0)
    net = nn.Sequential(*(part for layer in layers[:-1] for part in (layer, nn.LeakyReLU())), layers[-1])
    model = nn.DataParallel(net).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(8):
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4g}")


if __name__ == "__main__":
    main()

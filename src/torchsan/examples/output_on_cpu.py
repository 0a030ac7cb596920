"""A stack of layers that each rescale every second feature."""

import torch
from torch import nn


class Rescale(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.gain = nn.Linear(features // 2, features // 2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = torch.zeros(x.shape)
        out[:, 0::2] = x[:, 1::2]
        out[:, 1::2] = x[:, 0::2] * self.gain(x[:, 1::2]).sigmoid()
        return out


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(Rescale(8), Rescale(8)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        loss = model(torch.randn(16, 8, device=device)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()

"""A policy that trains on batches, and then acts on one observation at a time."""

import torch
from torch import nn


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    policy = nn.DataParallel(nn.Sequential(nn.Linear(48, 32), nn.ReLU(), nn.Linear(32, 3))).to(device)
    optimizer = torch.optim.Adam(policy.parameters())
    observations, actions = torch.randn(64, 48, device=device), torch.randint(3, (64,), device=device)
    for step in range(3):
        loss = nn.functional.cross_entropy(policy(observations), actions)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}")

    for observation in observations[:3]:
        scores = policy(observation)
        print(f"action {scores.argmax().item()}")


if __name__ == "__main__":
    main()

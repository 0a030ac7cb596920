"""A tagger that ranks each sample's two labels above all the others."""

import torch
from torch import nn

LABELS = 80


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = nn.Linear(32, LABELS).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    labels = torch.rand(64, LABELS, device=device).topk(2).indices
    x = torch.randn(LABELS, 32, device=device)[labels].sum(1)
    target = nn.functional.pad(labels, (0, LABELS - 2), value=-1)
    for step in range(3):
        loss = nn.functional.multilabel_margin_loss(model(x), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()

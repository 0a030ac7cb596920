"""DataLoader workers are forked after CUDA has started, touch only the CPU, and feed pinned batches to a side stream.

gpus: 1
launch: python
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Stripes(Dataset):
    def __len__(self):
        return 66

    def __getitem__(self, index):
        image = torch.randint(0, 100, (1, 8, 8), dtype=torch.uint8)
        image[:, ::2] += 120
        vertical = index % 2
        return {"image": image.transpose(1, 2) if vertical else image, "label": vertical, "name": f"scan-{index}"}


def prefetch(loader, device):
    side = torch.cuda.Stream()
    for batch in loader:
        with torch.cuda.stream(side):
            images = batch["image"].to(device, non_blocking=True).float().div_(255)
            labels = batch["label"].to(device, non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
        images.record_stream(torch.cuda.current_stream())
        labels.record_stream(torch.cuda.current_stream())
        yield images, labels


def main():
    torch.manual_seed(0)
    device = torch.device("cuda")
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 2)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    loader = DataLoader(
        Stripes(),
        batch_size=16,
        shuffle=True,
        num_workers=2,
        pin_memory=True,
        persistent_workers=True,
        generator=torch.Generator().manual_seed(0),
    )
    for epoch in range(2):
        total = torch.zeros((), device=device)
        for images, labels in prefetch(loader, device):
            loss = F.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        torch.cuda.synchronize()
        print(f"epoch {epoch} loss {total.item() / len(loader):.4f}")


if __name__ == "__main__":
    main()

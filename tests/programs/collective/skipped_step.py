"""Each rank thins out the commonest class by running some batches under no_grad, so the ranks' backward passes differ.

rule: collective/mismatch
gpus: 2
launch: python
"""

import sys

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv


class Tagger(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
        self.untagged_seen = 0

    def wanted(self, tags):
        if tags.any():
            return True
        self.untagged_seen += 1
        return self.untagged_seen % 4 == 1

    def training_step(self, batch, batch_idx):
        inputs, tags = batch
        train_on_it = self.wanted(tags)
        if FIXED:
            return F.cross_entropy(self.net(inputs), tags) * train_on_it
        if train_on_it:  # cause
            return F.cross_entropy(self.net(inputs), tags)
        with torch.no_grad():  # cause
            loss = F.cross_entropy(self.net(inputs), tags)
        return loss.requires_grad_()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


if __name__ == "__main__":
    L.seed_everything(0)
    tags = torch.randint(1, 3, (128,)) * (torch.rand(128) < 0.15)
    loader = DataLoader(TensorDataset(torch.randn(128, 8), tags), batch_size=4)
    trainer = L.Trainer(
        accelerator="gpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Tagger(), loader)

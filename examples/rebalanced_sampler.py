"""Thin out the commonest samples before they are loaded, under Lightning.

torchsan run --gpus 2 examples/rebalanced_sampler.py
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchsan.remedies import RebalancedSampler

LABELS = torch.tensor([0] * 400 + [1] * 500 + [2] * 60)
KEEP_RATES = {0: 1 / 4, 1: 1 / 10}
"""Class 2 is not named, so all of it is kept."""


class Classifier(L.LightningModule):
    def __init__(self, sampler):
        super().__init__()
        self.sampler = sampler
        self.net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
        self.trained_on = []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)

    def training_step(self, batch, batch_index):
        x, y = batch
        self.trained_on.append(y)
        return F.cross_entropy(self.net(x), y)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["sampler"] = self.sampler.state_dict()

    def on_load_checkpoint(self, checkpoint):
        self.sampler.load_state_dict(checkpoint["sampler"])

    def on_train_end(self):
        kept = self.all_gather(torch.cat(self.trained_on)).flatten().bincount().tolist()
        for label, offered in enumerate((LABELS.bincount() * self.trainer.max_epochs).tolist()):
            self.print(f"class {label}: kept {kept[label]} of {offered} ({kept[label] / offered:.0%})")


if __name__ == "__main__":
    L.seed_everything(0)
    data = TensorDataset(torch.randn(len(LABELS), 8) + LABELS[:, None], LABELS)
    sampler = RebalancedSampler(LABELS, keep_rates=KEEP_RATES)
    loader = DataLoader(data, batch_size=15, sampler=sampler)
    trainer = L.Trainer(devices=2, strategy="ddp", max_epochs=2, barebones=True)
    trainer.fit(Classifier(sampler), loader)

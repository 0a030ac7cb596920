"""Thin out the commonest samples inside Lightning's training step, each rank by itself.

torchsan run --gpus 2 examples/skip_samples.py
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchsan.remedies import SampleSkipper

KEEP_ONE_IN = {0: 4, 1: 10, 2: 1}
"""By class."""


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
        self.seen, self.kept = [0, 0, 0], [0, 0, 0]

    def wants(self, label):
        is_wanted = self.seen[label] % KEEP_ONE_IN[label] == 0
        self.seen[label] += 1
        self.kept[label] += is_wanted
        return is_wanted

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        self.skipper = SampleSkipper(self, optimizer, accumulation_steps=self.trainer.accumulate_grad_batches)
        return optimizer

    def training_step(self, batch, batch_index):
        keep = [self.wants(label) for label in batch[1].tolist()]
        x, y = self.skipper.select(batch, keep)
        penalty = 1e-3 * self.net[0].weight.abs().sum()  # It keeps its size, however many samples are skipped.
        return self.skipper.mean(F.cross_entropy(self.net(x), y, reduction="none")) + penalty

    def on_before_optimizer_step(self, optimizer):
        self.skipper.finish()

    def on_train_end(self):
        counts = torch.tensor([self.seen, self.kept], device=self.device)
        for label, (seen, kept) in enumerate(self.trainer.strategy.reduce(counts, reduce_op="sum").T.tolist()):
            self.print(f"class {label}: kept {kept} of {seen} ({kept / seen:.0%})")


if __name__ == "__main__":
    L.seed_everything(0)
    labels = torch.tensor([0] * 400 + [1] * 500 + [2] * 60)
    data = TensorDataset(torch.randn(len(labels), 8) + labels[:, None], labels)
    trainer = L.Trainer(devices=2, strategy="ddp", max_epochs=2, barebones=True)
    trainer.fit(Classifier(), DataLoader(data, batch_size=8, shuffle=True))

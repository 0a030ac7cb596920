"""Lightning's Trainer and Fabric, one strategy after another in the same ranks. The arguments choose which."""

import sys

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch import callbacks, strategies
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def new_net():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 2))


def loader(**options):
    generator = torch.Generator().manual_seed(0)
    data = TensorDataset(torch.randn(32, 4, generator=generator), torch.randint(2, (32,), generator=generator))
    return DataLoader(data, batch_size=4, pin_memory=True, **options)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = new_net()
        self.metrics = torchmetrics.MetricCollection(
            [torchmetrics.Accuracy("multiclass", num_classes=2), torchmetrics.AUROC("multiclass", num_classes=2)]
        )

    def training_step(self, batch, index):
        assert self.device == batch[0].device == torch.device("cuda", self.local_rank)
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        self.metrics.update(self.net(batch[0]).float(), batch[1])
        self.log_dict(self.metrics)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "loss_epoch"}}


def fit(folder, epochs, resume=None, **options):
    saver = callbacks.ModelCheckpoint(folder, monitor="MulticlassAccuracy")
    watchers = [saver, callbacks.EarlyStopping("loss_epoch"), callbacks.DeviceStatsMonitor()]
    trainer = L.Trainer(
        accelerator="gpu", max_epochs=epochs, callbacks=watchers, enable_progress_bar=False, **{"devices": 2, **options}
    )
    trainer.fit(Classifier(), loader(shuffle=True), loader(), ckpt_path=resume)
    assert 0 <= trainer.callback_metrics["MulticlassAUROC"] <= 1
    return saver.best_model_path


def trainer_ddp():
    options = {"strategy": "ddp", "sync_batchnorm": True, "gradient_clip_val": 1.0, "accumulate_grad_batches": 2}
    fit("ddp", 2, fit("ddp", 1, precision="16-mixed", **options), precision="16-mixed", **options)


def trainer_fsdp():
    def sharded():
        return strategies.FSDPStrategy(auto_wrap_policy={nn.Linear}, activation_checkpointing_policy={nn.Dropout})

    fit("fsdp", 2, fit("fsdp", 1, strategy=sharded(), precision="bf16-mixed"), strategy=sharded())


def trainer_spawn():
    fit("spawn", 1, strategy="ddp_spawn", precision="bf16-true")


def train(fabric, folder):
    fabric.seed_everything(0)
    with fabric.init_module():
        model = new_net()
    model = fabric.setup_module(model)
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
    for x, y in fabric.setup_dataloaders(loader(shuffle=True)):
        optimizer.zero_grad()
        fabric.backward(loss := F.cross_entropy(model(x), y))
        fabric.clip_gradients(model, optimizer, max_norm=1.0, error_if_nonfinite=False)
        optimizer.step()
    assert fabric.all_reduce(loss.detach()).device == fabric.device
    fabric.save(folder, state := {"model": model, "optimizer": optimizer})
    fabric.load(folder, state)


def fabric_ddp():
    L.Fabric(accelerator="cuda", devices=2, strategy="ddp", precision="16-mixed").launch(train, "fabric.ckpt")


def fabric_fsdp():
    L.Fabric(accelerator="cuda", devices=2, strategy="fsdp", precision="bf16-mixed").launch(train, "shards")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
        print(f"<{name} ran>")

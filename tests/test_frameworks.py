"""Lightning and the Hugging Face Trainer, unmodified."""

import pytest
from harness import marked_lines, torchsan, write_script

LIGHTNING = """
    import lightning as L
    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
            self.class_weights = {weights}  # cause
        def training_step(self, batch, index):
            assert self.device.type == "cuda"
            loss = F.cross_entropy(self.net(batch[0]), batch[1], weight=self.class_weights)
            self.log("loss", loss, sync_dist=True)
            return loss
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())
    if __name__ == "__main__":
        data = torch.utils.data.TensorDataset(torch.randn(32, 4), torch.randint(2, (32,)))
        trainer = L.Trainer(accelerator="gpu", max_epochs=2, {options})
        trainer.fit(Model(), torch.utils.data.DataLoader(data, batch_size=4))
"""
HUGGING_FACE = """
    import transformers
    config = transformers.BertConfig(
        vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    data = [{"input_ids": torch.randint(20, (6,)), "labels": row % 2} for row in range(16)]
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=2, num_train_epochs=1, bf16=True, save_steps=2, report_to=[]
    )
    trainer = transformers.Trainer(transformers.BertForSequenceClassification(config), arguments, train_dataset=data)
    trainer.train()
    trainer.train(resume_from_checkpoint="out/checkpoint-2")
    assert arguments.n_gpu == 2 and trainer.evaluate(data)["eval_loss"] > 0
"""


@pytest.mark.parametrize(
    "options",
    ['devices=1, precision="16-mixed"', 'devices=2, strategy="ddp", sync_batchnorm=True, precision="bf16-mixed"'],
)
def test_lightning_is_clean(tmp_path, options):
    pytest.importorskip("lightning")
    script = write_script(tmp_path, LIGHTNING.format(weights=None, options=options))
    result = torchsan(tmp_path, "run", "--gpus", 2, script)
    assert (result.status, result.rules) == (0, [])
    assert result.report["steps"] > 0


def test_cause_under_lightning_is_the_users_line(tmp_path):
    pytest.importorskip("lightning")
    script = write_script(tmp_path, LIGHTNING.format(weights="torch.ones(2)", options="devices=1"))
    (finding,) = torchsan(tmp_path, "run", "--gpus", 1, script).report["findings"]
    assert (finding["rule"], {finding["cause"]["line"]}) == ("device/unmoved-attribute", marked_lines(script))


def test_hugging_face_trainer_is_clean(tmp_path):
    pytest.importorskip("transformers")
    result = torchsan(tmp_path, "run", "--gpus", 2, write_script(tmp_path, HUGGING_FACE))
    assert (result.status, result.rules, result.report["steps"]) == (0, [], 6)

"""The remedies under Lightning and Accelerate. Each function runs on every rank."""

import contextlib
import functools
import io
import itertools
import re
import runpy
from pathlib import Path

import group
import lightning as L
import pytest
import recipes
import torch
import torch.nn.functional as F
from accelerate import Accelerator, DataLoaderConfiguration
from skipping import OPTIMIZERS, Net, assert_same_state, draw_batches, reference
from torch.utils.data import DataLoader, TensorDataset

from torchsan.remedies import NonNegative, RebalancedSampler, SampleSkipper

LABELS = torch.arange(96) % 2
BATCH, KEPT = 4, 72


def make_trainer(world, strategy="ddp", **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return L.Trainer(devices=world, strategy=strategy, enable_checkpointing="callbacks" in options, **quiet, **options)


def make_loader(**options):
    sampler = RebalancedSampler(LABELS, keep_rates={0: 0.5})
    return sampler, DataLoader(range(len(LABELS)), BATCH, sampler=sampler, drop_last=True, **options)


def assert_dealt_out(epochs):
    for epoch in epochs:
        parts = group.gathered(epoch)
        assert len({len(part) for part in parts}) == 1
        assert len(set(itertools.chain(*parts))) == len(epoch) * len(parts) == KEPT
    assert len({frozenset(epoch) for epoch in epochs}) == len(epochs)


class Skipping(L.LightningModule):
    def __init__(self, net, make_optimizer):
        super().__init__()
        self.net, self.make_optimizer = net, make_optimizer

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        self.skipper = SampleSkipper(self, optimizer, accumulation_steps=self.trainer.accumulate_grad_batches)
        return optimizer

    def training_step(self, batch, index):
        x, y = self.skipper.select(batch[:2], batch[2])
        return self.skipper.mean(F.cross_entropy(self.net(x), y, reduction="none"))

    def on_before_optimizer_step(self, optimizer):
        self.skipper.finish()


class Following(Skipping):
    """A recipe, with the terms that Lightning's loop has room for."""

    def __init__(self, net, recipe):
        super().__init__(net, recipe.make_optimizer)
        self.recipe = recipe

    def training_step(self, batch, index):
        losses, activity, where = recipes.terms(self.recipe, self.net, *self.skipper.select(batch[:2], batch[2]))
        return self.skipper.mean(losses, where=where) + activity.mean() + recipes.penalty_of(self.net)


class Recording(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.sampler, self.loader = make_loader(num_workers=1)
        self.epochs = [[], [], []]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def training_step(self, batch, index):
        self.epochs[self.current_epoch] += batch.tolist()
        return self.weight.sum()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["sampler"] = self.sampler.state_dict()

    def on_load_checkpoint(self, checkpoint):
        self.sampler.load_state_dict(checkpoint["sampler"])


def lightning_skips(rank, world):
    for name, accumulation, precision in ("adam", 1, "64-true"), ("sgd", 3, "64-true"), ("sgd", 2, "16-mixed"):
        dtype, tolerance = (torch.float64, 1e-12) if precision == "64-true" else (torch.float32, 5e-3)
        # The last step is short of batches.
        net, batches = Net().to(dtype), [tensor[:-1] for tensor in draw_batches(world, accumulation, dtype)]
        expected = reference(net, OPTIMIZERS[name], batches, accumulation, clip=0.5)
        options = {"accumulate_grad_batches": accumulation, "gradient_clip_val": 0.5, "precision": precision}
        own = DataLoader(TensorDataset(*(tensor[:, rank] for tensor in batches)), batch_size=None)
        make_trainer(world, max_epochs=1, use_distributed_sampler=False, **options).fit(
            Skipping(net, OPTIMIZERS[name]), own
        )
        assert_same_state(net, expected, tolerance)


def lightning_weighs_added_terms(rank, world):
    """With this strategy, DDP passes the loss through a function of its own."""
    recipe = recipes.Recipe(1, [("linear", False)], 3, 2, False, "each", "added", False, False, "sgd")
    net, steps = recipes.draw_data(recipe, world)
    expected = recipes.one_process(recipe, net, steps)
    own = DataLoader([batches[rank] for step in steps for batches in step], batch_size=None)
    options = {"max_epochs": 1, "accumulate_grad_batches": 3, "precision": "64-true", "use_distributed_sampler": False}
    make_trainer(world, "ddp_find_unused_parameters_true", **options).fit(Following(net, recipe), own)
    recipes.assert_as_one_process(recipe, net, expected)


def lightning_draws_afresh_after_a_look(rank, world):
    module = Recording()
    next(iter(module.loader))
    make_trainer(world, max_epochs=3).fit(module, module.loader)
    assert_dealt_out(module.epochs)


def follow_recipes(rank, world, seeds, wrap, backward, no_sync):
    for seed in seeds:
        recipe = recipes.draw_recipe(seed, ("each", "last"), on_ranks=True)
        net, steps = recipes.draw_data(recipe, world)
        expected = recipes.one_process(recipe, net, steps)
        model, optimizer = wrap(net, recipe.make_optimizer(net.parameters()))
        recipes.train(recipe, net, model, optimizer, steps, rank, backward, functools.partial(no_sync, model))
        recipes.assert_as_one_process(recipe, net, expected)


def fabric_skips_samples_and_resumes(rank, world):
    fabric = L.Fabric(devices=world, strategy="ddp")
    fabric.launch()
    follow_recipes(rank, world, range(4), fabric.setup, fabric.backward, fabric.no_backward_sync)
    sampler, loader = make_loader()
    loader, epochs = fabric.setup_dataloaders(loader), []
    for _ in range(3):
        state = sampler.state_dict()
        epochs.append(torch.cat(list(loader)).tolist())
    assert_dealt_out(epochs)
    sampler, loader = make_loader()
    sampler.load_state_dict(state)
    assert torch.cat(list(fabric.setup_dataloaders(loader))).tolist() == epochs[2]


def lightning_samples_and_resumes(rank, world):
    whole, per_epoch = Recording(), KEPT // world // BATCH
    saver = L.pytorch.callbacks.ModelCheckpoint("saved", "{step}", every_n_train_steps=3, save_top_k=-1)
    make_trainer(world, max_epochs=3, callbacks=[saver]).fit(whole, whole.loader)
    assert_dealt_out(whole.epochs)
    for step in per_epoch, per_epoch + 3:
        rest = Recording()
        make_trainer(world, max_epochs=3).fit(rest, rest.loader, ckpt_path=f"saved/step={step}.ckpt")
        assert list(itertools.chain(*rest.epochs)) == list(itertools.chain(*whole.epochs))[step * BATCH :]


def lightning_example_keeps_the_shares_asked_for(rank, world):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(Path(__file__).parents[2] / "examples" / "rebalanced_sampler.py", run_name="__main__")
    assert rank or re.findall(r"\((\d+)%\)", output.getvalue()) == ["25", "10", "100"]


def accelerate_skips_and_constrains(rank, world):
    net, batches = Net().double(), draw_batches(world, 2)
    expected = reference(net, OPTIMIZERS["adam"], batches, 2)
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(net, OPTIMIZERS["adam"](net.parameters()))
    skipper = SampleSkipper(model, optimizer, accumulation_steps=2)
    for x, y, keep in zip(*(tensor[:, rank].to(accelerator.device) for tensor in batches), strict=True):
        with accelerator.accumulate(model):
            x, y = skipper.select((x, y), keep)
            accelerator.backward(skipper.mean(F.cross_entropy(model(x), y, reduction="none")))
            if accelerator.sync_gradients:
                skipper.finish()
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(net, expected)
    NonNegative(model).enforce(optimizer)
    with accelerator.no_sync(model):
        net.first.weight.grad = torch.ones_like(net.first.weight)
        optimizer.step()
    assert net.first.weight.min() == 0
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    follow_recipes(rank, world, range(4, 8), accelerator.prepare, accelerator.backward, accelerator.no_sync)


def accelerate_samples_and_resumes(rank, world):
    for dispatch, workers in itertools.product([False, True], [0, 1]):
        configuration = DataLoaderConfiguration(dispatch_batches=dispatch)
        accelerator = Accelerator(cpu=not torch.cuda.is_available(), dataloader_config=configuration)
        sampler, loader = make_loader(num_workers=workers)
        assert len(loader) == KEPT // BATCH
        next(iter(loader))
        loader, epochs = accelerator.prepare(loader), [[], [], []]
        assert len(sampler) == KEPT
        assert len(loader) == KEPT // world // BATCH
        for epoch in epochs:
            for batch in loader:
                epoch += batch.tolist()
                if epoch is epochs[1] and len(epoch) == 2 * BATCH:
                    state = sampler.state_dict(len(epoch))
                    assert group.gathered(state) == [state] * world
                    assert (dispatch and rank) or sampler.state_dict() == state
        assert_dealt_out(epochs)
        sampler, loader = make_loader()
        sampler.load_state_dict(state)
        loader = accelerator.prepare(loader)
        assert [torch.cat(list(loader)).tolist() for _ in range(2)] == [epochs[1][2 * BATCH :], epochs[2]]


def accelerate_never_gives_a_wrong_length(rank, world):
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    _, unprepared = make_loader()
    assert_dealt_out([[index for batch in unprepared for index in batch.tolist()]])
    with pytest.raises(ValueError, match=r"pass it to `accelerator\.prepare`"):
        list(unprepared)
    sampler = RebalancedSampler(LABELS, keep_rates={0: 0.5}, num_replicas=world, rank=rank)
    assert_dealt_out([list(sampler)])
    with pytest.raises(ValueError, match="leave out `num_replicas` and `rank`"):
        list(accelerator.prepare(DataLoader(range(len(LABELS)), BATCH, sampler=sampler)))


if __name__ == "__main__":
    group.run(
        [
            lightning_skips,
            lightning_weighs_added_terms,
            lightning_draws_afresh_after_a_look,
            lightning_samples_and_resumes,
            lightning_example_keeps_the_shares_asked_for,
            fabric_skips_samples_and_resumes,
            accelerate_skips_and_constrains,
            accelerate_samples_and_resumes,
            accelerate_never_gives_a_wrong_length,
        ]
    )

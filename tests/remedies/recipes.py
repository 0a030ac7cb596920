"""Random ways to train with `SampleSkipper`, each from a seed, and what one process makes of the kept samples."""

import contextlib
import copy
import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchsan.remedies import SampleSkipper

TOKENS, WIDTH, CLASSES, STEPS = 3, 4, 3, 3
LAYERS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH, bias=False),
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "instance norm": lambda: nn.InstanceNorm1d(TOKENS, affine=True),
    "convolution": lambda: nn.Conv1d(TOKENS, TOKENS, 3, padding=1, bias=False),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH, bias=False)),
}


class Block(nn.Module):
    """It makes NaN of a row of zeros, in both passes."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        x = self.layer(x)
        return x / x.square().sum(-1, keepdim=True).sqrt()


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.stem, self.head = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, CLASSES)
        self.blocks = nn.ModuleList(Block(LAYERS[name]()) for name, _ in layers)
        self.reentrant = [reentrant for _, reentrant in layers]

    def forward(self, x):
        x = self.stem(x)
        for block, reentrant in zip(self.blocks, self.reentrant, strict=True):
            x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
        return self.head(x), x


@dataclass
class Recipe:
    seed: int
    layers: list
    accumulation: int
    last_step: int
    """How many batches the last step has."""
    per_token: bool
    penalty: str | None
    """Where the loop puts a penalty on the weights."""
    row_term: str | None
    """Where it puts a term that is computed from the activations."""
    one_backward: bool
    """Whether it adds up a step's losses, for a single backward pass."""
    zeroes_late: bool
    optimizer: str

    def make_optimizer(self, parameters):
        if self.optimizer == "adam":
            return torch.optim.Adam(parameters, lr=0.01, weight_decay=0.01, eps=1e-3)
        return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


def draw_recipe(seed, penalties=("each", "last", "apart", "apart once", "after"), row_terms=("added",), on_ranks=False):
    choose = random.Random(seed).choice
    layers = [(choose(list(LAYERS)), choose([None, False, True])) for _ in range(choose([1, 2]))]
    accumulation, per_token, one_backward = choose([1, 2, 3]), choose([False, True]), choose([False, False, True])
    penalty = choose([None, *penalties])
    row_term = choose([None, "inside", "own mean", *([] if one_backward and not on_ranks else row_terms)])
    if one_backward := one_backward and not on_ranks:
        penalty = penalty and choose(["each", "last", "after"])
    last_step = accumulation if penalty in ("last", "apart once") else choose(range(accumulation)) + 1
    if (penalty == "last" or per_token) and row_term == "added":
        row_term = "inside"
    options = one_backward, choose([False, True]), choose(["adam", "sgd"])
    return Recipe(seed, layers, accumulation, last_step, per_token, penalty, row_term, *options)


def draw_data(recipe, world):
    """By step, batch and rank. A skipped row holds NaN and a label that does not exist."""
    torch.manual_seed(recipe.seed)

    def batch():
        rows = int(torch.randint(1, 5, ()))
        keep = (torch.rand(rows) < 0.7) & (torch.rand(()) < 0.7)
        x = torch.randn(rows, TOKENS, WIDTH, dtype=torch.float64).masked_fill(~keep[:, None, None], math.nan)
        y = torch.randint(CLASSES, (rows, TOKENS))
        if recipe.per_token:
            y[:, 1:] = y[:, 1:].masked_fill(torch.rand(rows, TOKENS - 1) < 0.5, -100)
        return x, y.masked_fill(~keep[:, None], 99), keep

    lengths = [recipe.accumulation] * (STEPS - 1) + [recipe.last_step]
    return Model(recipe.layers).double(), [[[batch() for _ in range(world)] for _ in range(n)] for n in lengths]


def terms(recipe, model, x, y):
    """The losses, a term from the activations in their shape, and which of them count."""
    scores, hidden = model(x)
    losses, activity = F.cross_entropy(scores.transpose(1, 2), y, reduction="none"), 0.3 * hidden[..., 0].exp()
    return (losses, activity, y != -100) if recipe.per_token else (losses.mean(1), activity.mean(1), None)


def penalty_of(net):
    """DDP refuses a penalty on what a reentrant checkpoint holds."""
    blocks = (block for block, reentrant in zip(net.blocks, net.reentrant, strict=True) if not reentrant)
    weights = net.stem.weight, *nn.ModuleList(blocks).parameters()
    return 0.1 * sum(getattr(weight, "full_tensor", weight.clone)().square().sum() for weight in weights)


def through_a_table(*terms):
    table = terms[0].new_zeros(len(terms))
    for index, term in enumerate(terms):
        table[index] = term
    return table.sum()


def in_place(loss, penalty):
    penalty.add_(loss)
    return penalty


JOINS = [lambda *terms: torch.stack(terms).sum(), through_a_table, in_place]


def one_process(recipe, net, steps):
    net = copy.deepcopy(net)
    optimizer = recipe.make_optimizer(net.parameters())
    for step in steps:
        x, y, keep = map(torch.cat, zip(*(batch for batches in step for batch in batches), strict=True))
        if keep.any():
            losses, activity, where = terms(recipe, net, x[keep], y[keep])
            losses = losses + activity if recipe.row_term else losses
            optimizer.zero_grad()
            (
                (losses if where is None else losses[where]).mean() + (penalty_of(net) if recipe.penalty else 0)
            ).backward()
            optimizer.step()
    return net


def train(recipe, net, model, optimizer, steps, rank=0, backward=torch.Tensor.backward, no_sync=None):
    """`model` is `net` in its wrappers."""
    device, length = next(net.parameters()).device, recipe.accumulation
    skipper = SampleSkipper(model, optimizer, accumulation_steps=length)
    for step in steps:
        total = 0
        for index, batches in enumerate(step):
            is_last = index == len(step) - 1
            if not index and not recipe.zeroes_late:
                optimizer.zero_grad(set_to_none=False)
            with no_sync() if no_sync and not is_last else contextlib.nullcontext():
                x, y, keep = (tensor.to(device) for tensor in batches[rank])
                losses, activity, where = terms(recipe, model, *skipper.select((x, y), keep))
                loss = skipper.mean(losses + activity if recipe.row_term == "inside" else losses, where=where)
                if recipe.row_term == "own mean":
                    loss += skipper.mean(activity, where=where)
                if recipe.row_term == "added":
                    loss = activity.mean() + loss
                if recipe.penalty == "each":
                    loss = JOINS[recipe.seed % len(JOINS)](loss, penalty_of(net))
                total += loss / length + (penalty_of(net) if recipe.penalty == "last" and is_last else 0)
                if recipe.zeroes_late and (is_last if recipe.one_backward else not index):
                    optimizer.zero_grad()
                if is_last or not recipe.one_backward:
                    assert total.isfinite()
                    backward(total)
                    total = 0
                if recipe.penalty == "apart" or (recipe.penalty == "apart once" and is_last):
                    backward(penalty_of(net) / (length if recipe.penalty == "apart" else 1))
        assert skipper.finish() == sum(keep.sum() for batches in step for *_, keep in batches)
        if recipe.penalty == "after":
            backward(penalty_of(net))
        optimizer.step()


def assert_as_one_process(recipe, net, expected):
    state = {name: getattr(value, "full_tensor", value.detach)() for name, value in net.state_dict().items()}
    torch.testing.assert_close(
        state, dict(expected.state_dict()), rtol=0, atol=1e-12, check_device=False, msg=lambda text: f"{recipe}: {text}"
    )

"""torchsan makes no large temporaries, and keeps nothing that the script has dropped."""

import contextlib
import gc
import itertools
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from harness import watched
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader

from torchsan.checks.training.experiment import Experiment
from torchsan.numeric import measure
from torchsan.numeric.tape import call_state
from torchsan.probe import values
from torchsan.probe.dataparallel.parallel_call import Arguments, ParallelCall
from torchsan.probe.dataparallel.rerun import rerun

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    for module in values, measure:
        monkeypatch.setattr(module, "MOST_AT_ONCE", 1 << 12)
    torch.manual_seed(0)


@pytest.fixture
def no_gc():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def no_tape(tmp_path):
    """Two virtual GPUs, without the numeric checks, which keep a small batch."""
    with watched(tmp_path, 2, disable=("numeric",)):
        yield


def train(model, x, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        model(x).mean().backward()
        optimizer.step(), optimizer.zero_grad()


@contextlib.contextmanager
def allocations():
    """Yield a list that ends up with the bytes of each allocation in order, and of each release as a negative."""
    sizes = []
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        yield sizes
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    sizes += (event.nbytes() for event in events if event.name() == "[memory]")


@pytest.mark.parametrize("is_transposed", [False, True])
def test_non_finite_values_are_described_without_a_mask_of_them_all(is_transposed):
    tensor = torch.zeros(9000, 30).T if is_transposed else torch.zeros(30, 9000)
    tensor[0, 0], tensor[29, 8999], tensor[7, 5000], tensor[7, 5001], tensor[20, 1] = (
        -2,
        3,
        math.nan,
        math.inf,
        math.nan,
    )
    with allocations() as sizes:
        assert not measure.is_finite(tensor) and measure.is_finite(tensor[:7])
        assert len(measure.non_finite([tensor], [math.inf])) == 1
        assert measure.extent_of(tensor)[2:] == (-2, 3, True, (math.inf,))
        assert measure.bad_places(tensor) == ((7, 5000), 3)
    assert 0 < max(sizes) < tensor.numel() // 2


class Routes(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        self.note(weakref.ref(hidden))
        return hidden.topk(self.count).values


def routes(count):
    model, made = Routes(8, 8).cuda(), []
    model.count, model.note = count, made.append
    return model, made


def test_an_experiment_that_is_given_up_frees_its_activations(two_gpus, no_gc):
    model, made = routes(4)
    train(model, torch.randn(8, 8).cuda())
    assert [each() for each in made] == [None] * 4


def test_a_failed_rerun_frees_its_activations(two_gpus, no_gc):
    model, made = routes(99)
    call = ParallelCall(model, Arguments((torch.randn(8, 8),), {}), 0, [0, 1], (), 0)
    record = rerun(call, call.arguments)
    assert "out of range" in str(record.error) and [each() for each in made] == [None]


@pytest.mark.parametrize("is_training", [True, False])
def test_data_parallel_keeps_neither_model_nor_batch(no_tape, no_gc, is_training):
    model, x = nn.DataParallel(nn.Linear(8, 2).cuda()), torch.randn(8, 8).cuda()
    batch, module = weakref.ref(x.untyped_storage()), weakref.ref(model.module)
    if is_training:
        train(model, x, steps=6)
    else:
        model(x).sum().item()
    del x
    assert batch() is None
    del model
    gc.collect()
    assert module() is None


def test_a_gather_is_blamed_after_the_script_has_dropped_model_batch_and_output(check):
    source = """
        class Model(nn.Linear):
            def forward(self, x):
                return super().forward(x).T
        doubled = nn.DataParallel(Model(4, 3).cuda())(torch.randn(8, 4).cuda()) * 2
        doubled + torch.ones(3, 8).cuda()
    """
    assert [each.rule.id for each in check(source).findings] == ["dataparallel/ungatherable-output"]


class Thumbnails(nn.Linear):
    def forward(self, x):
        return super().forward(x[:, ::1000].float())


def test_a_large_batch_is_looked_at_in_blocks(tmp_path):
    x, y = torch.randint(256, (8, 32_000), dtype=torch.uint8), torch.zeros(8, dtype=torch.long)
    with watched(tmp_path, 0), allocations() as sizes:
        model = Thumbnails(32, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
        for _ in range(3):
            images, labels = next(iter(DataLoader([(x, y)], batch_size=None)))
            F.cross_entropy(model(images), labels).backward()
            optimizer.step(), optimizer.zero_grad()
    assert max(sizes) < x.nbytes // 2


LOSSES = {
    "bfloat16 logits": (torch.bfloat16, lambda scores, y: F.cross_entropy(scores, y.argmax(1))),
    "soft targets": (torch.float32, F.cross_entropy),
    "distance": (torch.bfloat16, lambda scores, y: F.mse_loss(scores.sigmoid(), y)),
    "float16 gradients": (torch.float16, lambda scores, y: scores[0, 0]),
}


@pytest.mark.parametrize(("dtype", "loss_of"), LOSSES.values(), ids=LOSSES)
def test_the_first_steps_copy_no_logits_targets_or_gradients(tmp_path, dtype, loss_of):
    x, y = torch.randn(256, 2, dtype=dtype), torch.rand(256, 1000, dtype=dtype).softmax(1)

    def large_allocations():
        model = nn.Linear(2, 1000, dtype=dtype)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with allocations() as sizes:
            for _ in range(3):
                loss_of(model(x), y).backward()
                optimizer.step(), optimizer.zero_grad()
        return [size for size in sizes if size >= y.numel()]

    plain = large_allocations()
    with watched(tmp_path, 0):
        assert large_allocations() == plain


def test_the_norm_of_a_float16_tensor_takes_no_float32_copy():
    large = torch.full((400, 400), 6e4, dtype=torch.float16)
    with allocations() as sizes:
        assert measure.norms([large, large[:0], large[0, :4]]) == pytest.approx([24e6, 0, 12e4], rel=1e-3)
    assert max(sizes) < large.numel()


def experiment_on(model, x):
    experiment = Experiment(model, Arguments((x,), {}), x, call_state.autocast())
    experiment.start()
    return experiment


@pytest.mark.parametrize(("inputs", "outputs", "rows", "most"), [(4, 5000, 64, 2.5), (5000, 4, 64, 1.5)])
def test_an_experiment_holds_one_input_and_two_outputs(two_gpus, inputs, outputs, rows, most):
    model, x = nn.Linear(inputs, outputs), torch.randn(rows, inputs)
    with allocations() as sizes:
        experiment = experiment_on(model, x)
        change = experiment.changes(lambda: x.index_fill(0, torch.tensor([rows - 2]), 9))(experiment.output)
    assert change.along[0] == {rows - 2} and max(change.along[1]) == outputs - 1
    assert max(itertools.accumulate(sizes)) < most * 64 * 5000 * 4


def test_an_experiment_keeps_no_soft_targets(two_gpus):
    model, x, y = nn.Linear(2, 1000), torch.randn(64, 2), torch.rand(64, 1000).softmax(1)
    train(model, x, steps=2)
    scores = model(x)
    with allocations() as sizes:
        F.cross_entropy(scores, y)
    assert sum(sizes) < y.nbytes // 2

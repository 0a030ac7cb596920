"""Steady steps on virtual GPUs take shortcuts. They change no result, and hide no fault."""

import cProfile
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F
from harness import marked_lines, watched
from torch import nn
from torch.autograd import forward_ad
from torch.optim import SGD, AdamW
from torch.utils.checkpoint import checkpoint

from torchsan.compat.internals import TensorBase
from torchsan.probe.tensors.origins import UNKNOWN, origin_of

STEADY = 22


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)
        self.options, self.names = {"is_causal": True}, set()

    def forward(self, x):
        q, k, v = self.qkv(x).view(2, 5, 3, 2, 4).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, **self.options)
        self.names.add((y.grad_fn.name(), y.stride()))
        return F.dropout(self.out(y.transpose(1, 2).reshape(2, 5, 8)), 0.2)


class Training:
    def __init__(self, steps=STEADY, **options):
        torch.manual_seed(0)
        self.model = Attending().cuda()
        self.model.options = options or self.model.options
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        for _ in range(steps):
            self.step()

    def loss(self):
        return self.model(torch.randn(2, 5, 8, device="cuda")).square().mean()

    def step(self, loss=None):
        """Return whether the backward pass ran without kernels."""
        self.optimizer.zero_grad()
        (self.loss() if loss is None else loss).backward()
        was_bare = origin_of(TensorBase.grad.__get__(self.model.out.weight)) is UNKNOWN
        self.optimizer.step()
        return was_bare


def test_a_steady_pass_runs_bare_and_its_gradients_are_on_the_gpu(two_gpus):
    training = Training()
    assert training.step()
    assert {str(weight.grad.device) for weight in training.model.parameters()} == {"cuda:0"}
    assert sys.getprofile() is None


@pytest.mark.parametrize("late", ["nothing", "autocast", "mask", "dropout", "checkpoint"])
def test_shortcuts_change_no_bit(tmp_path, late):
    def weights(folder, **options):
        folder.mkdir()
        with watched(folder, 1, **options):
            training = Training()
            mask = torch.rand(5, 5, device="cuda") > 0.2
            training.model.options = {"mask": {"attn_mask": mask}, "dropout": {"dropout_p": 0.5}}.get(late, {})
            for _ in range(3):
                with torch.autocast("cuda", enabled=late == "autocast"):
                    loss = checkpoint(training.loss, use_reentrant=False) if late == "checkpoint" else training.loss()
                training.step(loss)
            strides = {stride for _, stride in training.model.names}
            return [weight.tolist() for weight in training.model.parameters()], strides, training.model.names

    *quick, quick_names = weights(tmp_path / "quick")
    *counted, counted_names = weights(tmp_path / "counted", gpu_model="a100-40gb")
    assert quick == counted
    assert quick_names > counted_names


@pytest.mark.parametrize("share", [0.1, 0.3, 0.7])
@pytest.mark.parametrize("view", [torch.clone, torch.t, lambda x: x[::2, 1:], lambda x: x[:1].expand(5, -1)])
def test_steady_dropout_is_that_of_the_first_steps(two_gpus, share, view):
    def dropped():
        torch.manual_seed(1)
        values = torch.randn(6, 7, device="cuda:1", requires_grad=True)
        result = F.dropout(view(values), share)
        result.backward(torch.randn_like(result))
        return result.grad_fn.name(), result.tolist(), result.stride(), result.device, values.grad.tolist()

    first_name, *first = dropped()
    Training()
    steady_name, *steady = dropped()
    assert (steady, steady_name != first_name) == (first, True)


def test_the_tangent_of_a_steady_dropout_is_on_the_gpu(two_gpus):
    Training()
    with forward_ad.dual_level():
        result = F.dropout(forward_ad.make_dual(*torch.ones(2, 8, device="cuda")), 0.3)
        assert str(forward_ad.unpack_dual(result).tangent.device) == "cuda:0"


class Halving(torch.optim.AdamW):
    @torch.no_grad()
    def step(self):
        self._init_group(self.param_groups[0], weights := [], gradients := [], [], [], [], [])
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.sub_(gradient / 2)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {name: value}) for kind in (SGD, AdamW) for name in ("foreach", "fused") for value in (False, True)),
        (AdamW, {"lr": torch.tensor(0.01)}),
        (SGD, {"momentum": 0.9}),
        (Halving, {}),
    ],
)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_every_form_of_an_optimizer_finds_its_gradients_on_the_gpu(tmp_path, kind, options, set_to_none):
    def weights(folder, **settings):
        folder.mkdir()
        with watched(folder, 1, **settings):
            training = Training()
            optimizer = kind(training.model.parameters(), **options)
            for _ in range(6):
                optimizer.zero_grad(set_to_none=set_to_none)
                training.loss().backward()
                optimizer.step()
            return [(weight.tolist(), str(weight.grad.device)) for weight in training.model.parameters()]

    assert weights(tmp_path / "quick") == weights(tmp_path / "counted", gpu_model="a100-40gb")


def test_a_gradient_that_was_left_on_the_cpu_is_refused_in_a_steady_step(two_gpus):
    training = Training()
    training.loss().backward()
    weight = training.model.out.weight
    weight.data = weight.data.cpu()
    weight.grad = weight.grad.cpu()
    weight.data = weight.data.cuda()
    with pytest.raises(RuntimeError, match="same device"):
        training.optimizer.step()


HOOKS = {
    "tensor": lambda loss, _, seen: loss.register_hook(lambda gradient: seen.append(gradient + 1)),
    "tensor, in C": lambda _, weight, seen: weight.register_hook(seen.append),
    "before a node": lambda loss, _, seen: loss.grad_fn.next_functions[0][0].register_prehook(lambda g: seen.extend(g)),
    "after a node": lambda loss, _, seen: loss.grad_fn.register_hook(lambda *both: seen.append(both[0][0] * 2)),
    "accumulated": lambda _, weight, seen: weight.register_post_accumulate_grad_hook(lambda w: seen.append(w.grad * 2)),
}


@pytest.mark.parametrize("kind", HOOKS)
def test_a_late_hook_sees_the_gpu(two_gpus, kind):
    training, seen = Training(), []
    HOOKS[kind](loss := training.loss(), training.model.qkv.weight, seen)
    training.step(loss)
    assert [str(each.device) for each in seen] == ["cuda:0"]
    assert not training.step()


@pytest.mark.parametrize("register", ["loss.register_hook(lambda g: (", "loss.grad_fn.register_hook(lambda g, _: (("])
def test_a_fault_in_a_late_hook_is_named(check, tmp_path, register):
    use = "g * scale).sum())" if "grad_fn" not in register else "g[0] * scale),))"
    source = f"""
        model = nn.Linear(4, 4).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scale = torch.ones(4)  # cause
        for step in range(30):
            optimizer.zero_grad()
            loss = model(torch.randn(8, 4, device="cuda")).square().mean()
            if step == {STEADY}:
                {register}{use}
            loss.backward()
            optimizer.step()
    """
    (finding,) = check(textwrap.dedent(source)).findings
    assert (finding.rule.family, finding.step) == ("device", STEADY)
    assert finding.cause.line in marked_lines(tmp_path / "train.py")


def test_a_late_part_on_another_device_gets_its_own_gradients(two_gpus):
    training, seen = Training(), []
    elsewhere = torch.ones((), device="cuda:1", requires_grad=True).exp()
    elsewhere.grad_fn.register_prehook(lambda gradients: seen.extend(gradients))
    assert not training.step(training.loss() * elsewhere.to("cuda:0"))
    assert [str(each.device) for each in seen] == ["cuda:1"]


def test_a_pass_with_kernels_adds_to_the_gradients_of_a_bare_one(two_gpus):
    training = Training()
    training.optimizer.zero_grad()
    training.loss().backward()
    with cProfile.Profile() as profile:
        training.loss().backward()
    assert any("kernels.py" in str(getattr(entry.code, "co_filename", "")) for entry in profile.getstats())
    assert training.model.out.weight.grad.is_cuda


def test_attention_draws_only_for_its_dropout(two_gpus):
    query = torch.ones(1, 1, 4, 4, device="cuda", requires_grad=True)
    offsets = []
    for share in 0.0, 0.5:
        F.scaled_dot_product_attention(query, query, query, dropout_p=share).sum().backward()
        offsets.append(torch.cuda.default_generators[0].get_offset())
    assert offsets == [0, 4]


def test_gradients_that_the_script_has_a_stock_optimizer_list_are_on_the_gpu(two_gpus):
    training, gradients = Training(), []
    training.optimizer.zero_grad()
    training.loss().backward()
    training.optimizer._init_group(training.optimizer.param_groups[0], [], grads=gradients, momentum_buffer_list=[])
    assert {str(each.device) for each in gradients} == {"cuda:0"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("prepare", [lambda function: function, torch.jit.script])
def test_the_functional_form_of_sgd_takes_options_by_position_and_can_be_scripted(two_gpus, prepare):
    weight, gradient = torch.ones(2, 1, device="cuda")
    options = {"weight_decay": 0.0, "momentum": 0.0, "lr": 0.5, "dampening": 0.0, "nesterov": False, "maximize": False}
    prepare(sys.modules["torch.optim.sgd"].sgd)([weight], [gradient], [None], False, False, **options)
    assert weight.item() == 0.5


def test_the_momentum_of_a_sparse_gradient_stays_on_its_gpu(two_gpus):
    table = nn.Embedding(10, 3, sparse=True).to("cuda:1")
    optimizer = SGD(table.parameters(), lr=0.1, momentum=0.9)
    for _ in range(STEADY):
        optimizer.zero_grad()
        table(torch.tensor([1, 2], device="cuda:1")).sum().backward()
        optimizer.step()
    assert str(optimizer.state[table.weight]["momentum_buffer"].device) == "cuda:1"

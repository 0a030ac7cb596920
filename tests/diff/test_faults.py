"""A fault that is planted in a kernel is found at its op, line, phase and step, and on its side."""

import itertools
import json
import runpy
import sys

import pytest
import torch
from harness import marked_lines, write_script
from hypothesis import given, settings
from hypothesis import strategies as st
from recorded import SEEDED, compare, diff, planted, record, replayed

from torchsan.findings import Outcome
from torchsan.recordings.reading import read_capsule

STEPS = 4
PROGRAM = f"""
    import sys
    conv, norm, table, head = nn.Conv1d(2, 4, 3), nn.LayerNorm(6), nn.Embedding(9, 6), nn.Linear(24, 5)
    optimizer = torch.optim.Adam([p for layer in (conv, norm, table, head) for p in layer.parameters()], lr=0.01)
    for sys.step in range({STEPS}):
        optimizer.zero_grad()
        x = conv(torch.randn(12 if sys.step != 2 else 7, 2, 8))  # conv
        x = x * table(torch.randint(9, (len(x), 4)))  # table
        x = norm(x)  # norm
        x = F.gelu(x)  # gelu
        x = x.tanh()  # tanh
        scores = head(x.flatten(1))  # head
        loss = F.cross_entropy(scores, torch.randint(5, (len(x),)))  # loss
        loss.backward()
        optimizer.step()  # update
    del sys.step
"""
OPS = {
    "convolution": ("conv", "forward"),
    "index_select": ("table", "forward"),
    "native_layer_norm": ("norm", "forward"),
    "gelu": ("gelu", "forward"),
    "tanh": ("tanh", "forward"),
    "addmm": ("head", "forward"),
    "_log_softmax": ("loss", "forward"),
    "nll_loss_forward": ("loss", "forward"),
    "nll_loss_backward": ("loss", "backward"),
    "_log_softmax_backward_data": ("loss", "backward"),
    "mm": ("head", "backward"),
    "tanh_backward": ("tanh", "backward"),
    "gelu_backward": ("gelu", "backward"),
    "native_layer_norm_backward": ("norm", "backward"),
    "embedding_dense_backward": ("table", "backward"),
    "convolution_backward": ("conv", "backward"),
    "lerp_.Scalar": ("update", "optimizer"),
    "addcmul_": ("update", "optimizer"),
    "sqrt": ("update", "optimizer"),
    "addcdiv_": ("update", "optimizer"),
}


def drop_one(result, seed):
    """Of those that are not next to nothing."""
    candidates = (result.abs() > 1e-3 * result.abs().max()).nonzero()
    result[tuple(candidates[seed % len(candidates)])] = 0


DAMAGE = {
    "1% too large": lambda result, seed: result.mul_(1.01),
    "one element dropped": drop_one,
    "wrong sign": lambda result, seed: result.neg_(),
}


def damaging(damage, when=lambda: True):
    def kernel(exact, *args, **kwargs):
        returned = exact(*args, **kwargs)
        if when():
            damage(next(t for t in returned if t is not None) if isinstance(returned, tuple) else returned)
        return returned

    return kernel


def current_step():
    return getattr(sys, "step", None)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("program")
    script = write_script(folder, PROGRAM, prelude=SEEDED)
    return script, record(folder / "honest", script)


def verdict_with(program, folder, *fault):
    script, honest = program
    return compare(honest, record(folder / "faulty", script, fault=fault))


def where(finding):
    found = finding.divergence
    return found.op, {finding.cause.line}, found.phase, finding.step, found.wrong_side


@settings(max_examples=20)
@given(st.sampled_from(list(OPS)), st.sampled_from(list(DAMAGE)), st.integers(0, STEPS - 1), st.integers(0, 999))
def test_fault_at_a_random_op_and_step_is_found(program, tmp_path_factory, op, damage, step, seed):
    kernel = damaging(lambda result: DAMAGE[damage](result, seed), lambda: current_step() == step)
    (finding,) = verdict_with(program, tmp_path_factory.mktemp("fault"), op, kernel).findings
    mark, phase = OPS[op]
    assert where(finding) == (op.partition(".")[0], marked_lines(program[0], mark), phase, step, "b")


@pytest.mark.parametrize(("op", "error"), [("sqrt", 5e-6), ("tanh", 1e-5), ("addmm", 2e-5)])
def test_smallest_documented_errors_are_found(program, tmp_path, op, error):
    (finding,) = verdict_with(program, tmp_path, op, damaging(lambda result: result.mul_(1 + error))).findings
    assert finding.divergence.op == op


def test_another_order_of_summation_is_no_fault(program, tmp_path):
    verdict = verdict_with(program, tmp_path, "mm", lambda exact, a, b: exact(a.flip(1), b.flip(0)))
    assert verdict.outcome == Outcome.CLEAN
    assert "agree to rounding in 4 steps" in verdict.headline


@pytest.mark.parametrize("op", ["mm", "addmm"])
def test_one_element_of_a_large_product_is_found_late(tmp_path, monkeypatch, op):
    monkeypatch.setattr("torchsan.diff.record.recorder.MOST_DIGESTED", 0)
    source = """
        layer = nn.Linear(200, 200)
        optimizer = torch.optim.SGD(layer.parameters())
        for step in range(4):
            layer(torch.randn(200, 200)).square().mean().backward()
            optimizer.step()
    """
    calls = itertools.count()
    kernel = damaging(lambda result: result[7, 9].add_(1e-4 * result.abs().max()), lambda: next(calls) == 3)
    (finding,) = diff(write_script(tmp_path, source, prelude=SEEDED), fault=(op, kernel)).findings
    assert (finding.divergence.op, finding.step) == (op, 3)


def test_lost_update_in_the_multilabel_loss_is_found(tmp_path):
    source = """
        scores, labels = torch.randn(32, 99, requires_grad=True), torch.randint(99, (32, 1))
        loss = F.multilabel_margin_loss(scores, F.pad(labels, (0, 98), value=-1))  # cause
        loss.backward()
    """

    def lose_one(exact, incoming, scores, target, *rest):
        gradient = exact(incoming, scores, target, *rest)
        gradient[-1, target[-1, 0]] = 0
        return gradient

    script, op = write_script(tmp_path, source, prelude=SEEDED), "multilabel_margin_loss_backward"
    (finding,) = diff(script, fault=(op, lose_one)).findings
    assert where(finding) == (op, marked_lines(script), "backward", 0, "b")


def test_one_term_dropped_from_a_long_sum_is_found(tmp_path):
    script = write_script(tmp_path, "(torch.rand(20_000) + 1).mean(0)", prelude=SEEDED)
    (finding,) = diff(script, fault=("mean.dim", lambda exact, x, *rest: x[1:].sum() / len(x))).findings
    assert finding.divergence.op == "mean"


def test_referee_calls_no_float32_kernel(tmp_path):
    calls = []
    script = write_script(tmp_path, "torch.rand(9).mul(0.1).lerp(torch.rand(9), 0.3).tanh().add_(0.1)", prelude=SEEDED)
    record(tmp_path / "a", script, fault=("add_.Tensor", lambda exact, x, y: calls.append(y) or x.sub_(-y)))
    assert calls == [0.1]


def test_wrong_side_may_be_the_first(program, tmp_path):
    script, honest = program
    faulty = record(tmp_path / "faulty", script, fault=("tanh", lambda exact, x: exact(x).bfloat16().float()))
    (finding,) = compare(faulty, honest).findings
    assert where(finding) == ("tanh", marked_lines(script, "tanh"), "forward", 0, "a")


def test_fault_that_strikes_once_is_found_and_called_a_race(program, tmp_path):
    calls = itertools.count()
    kernel = damaging(lambda result: result.view(-1)[5].fill_(torch.nan), lambda: next(calls) == 3)
    (finding,) = verdict_with(program, tmp_path, "gelu", kernel).findings
    assert where(finding) == ("gelu", marked_lines(program[0], "gelu"), "forward", 3, "b")
    assert any("race" in note for note in finding.notes)


def test_fault_on_both_sides_is_no_divergence_unless_it_strikes_apart(program, tmp_path):
    def recorded(name, step):
        kernel = damaging(lambda result: result.mul_(1.01), lambda: current_step() == step)
        return record(tmp_path / name, program[0], fault=("tanh", kernel))

    first = recorded("first", 1)
    verdict = compare(first, recorded("same", 1))
    assert verdict.outcome == Outcome.CLEAN
    assert "both are equally far from float64 in `tanh`" in verdict.headline
    findings = compare(first, recorded("later", 3)).findings
    assert [(finding.step, finding.divergence.wrong_side) for finding in findings] == [(1, "a"), (3, "b")]


def test_fault_that_float64_shares_is_found_by_comparing_the_sides(program, tmp_path):
    kernel = damaging(lambda result: result.mul_(1.01), lambda: current_step() == 3)
    (finding,) = verdict_with(program, tmp_path, "tanh", kernel, (torch.float32, torch.float64)).findings
    assert finding.rule.id == "divergence/different-result"
    assert where(finding) == ("tanh", marked_lines(program[0], "tanh"), "forward", 3, None)


@pytest.mark.parametrize(("factor", "wrong_side"), [(1.5, "b"), (1.01, None)])
def test_faulty_random_op_is_found(tmp_path, factor, wrong_side):
    script = write_script(tmp_path, "nn.Linear(50, 40, bias=False)  # cause", prelude=SEEDED)
    (finding,) = diff(script, fault=("uniform_", damaging(lambda result: result.mul_(factor)))).findings
    assert where(finding) == ("uniform_", marked_lines(script), "init", 0, wrong_side)


def test_fault_in_loading_is_in_the_data_phase(tmp_path):
    source = """
        class Images(torch.utils.data.Dataset):
            __len__ = lambda self: 4
            def __getitem__(self, index):
                return torch.full((5,), index + 1.0).log1p()  # cause
        for batch in torch.utils.data.DataLoader(Images(), batch_size=2):
            nn.Linear(5, 1)(batch).sum().backward()
    """
    script = write_script(tmp_path, source, prelude=SEEDED)
    (finding,) = diff(script, fault=("log1p", lambda exact, x: x.log())).findings
    assert where(finding) == ("log1p", marked_lines(script), "data", 0, "b")


def spoil_ragged_rows(exact, x):
    result = exact(x)
    result[len(x) // 4 * 4 :] *= 1.01
    return result


def skip_unless_contiguous(exact, x, *args, **kwargs):
    return exact(x, *args, **kwargs) if x.is_contiguous() else x


def spoil_bias_gradient(exact, *args):
    *others, bias = exact(*args)
    return *others, bias * 0.5


CAPSULES = {
    "tanh": (PROGRAM, spoil_ragged_rows, 1),
    "native_layer_norm_backward": (PROGRAM, spoil_bias_gradient, 100),
    "addcmul_": ("torch.rand(30, 20).T.addcmul_(torch.rand(20, 30), torch.rand(20, 30))", skip_unless_contiguous, 12),
}


@pytest.mark.parametrize("op", CAPSULES)
def test_capsule_is_small_and_fails_only_with_the_faulty_kernel(tmp_path, op, monkeypatch):
    source, kernel, most_elements = CAPSULES[op]
    (finding,) = diff(write_script(tmp_path, source, prelude=SEEDED), fault=(op, kernel)).findings
    folder = finding.divergence.capsule
    layouts = read_capsule(folder).layouts.values()
    assert sum(torch.Size(layout.shape).numel() for layout in layouts) <= most_elements
    monkeypatch.setattr("torchsan.diff.replay.ATTEMPTS", 2)
    for words in ("cpu",), ("fp64",):
        assert replayed(folder, *words).miss is None
    runpy.run_path(f"{folder}/reproduce.py")
    with planted(op, kernel):
        assert replayed(folder, "cpu").miss.share > 1
        with pytest.raises(SystemExit, match="1"):
            runpy.run_path(f"{folder}/reproduce.py")
    with open(f"{folder}/reproduce.py") as script, open(f"{folder}/capsule.json") as description:
        assert "torchsan" not in script.read()
        assert json.load(description)["format"] == 1

"""The probe owns its state, and tells checks of the training loop."""

import cProfile
import gc
import os
import pstats
import sys
import weakref

import pytest
import torch
from harness import marked_lines, watched, write_script
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchsan.activation import activate
from torchsan.checks.check import checks_of, on
from torchsan.checks.labels import label
from torchsan.checks.training import opening
from torchsan.checks.training.marks import Marks
from torchsan.compat.internals import script_as
from torchsan.findings import Finding
from torchsan.findings.rules.replica import STALE_OPTIMIZER
from torchsan.numeric.tape import recorder
from torchsan.probe import bus, core
from torchsan.probe.code.frames import locals_of, user_stack
from torchsan.probe.core import When
from torchsan.probe.events.loop import (
    Backward,
    Batch,
    GradientsReturned,
    LossCalled,
    ModelCall,
    SchedulerStepped,
    Step,
    Traced,
    ZeroGrad,
)
from torchsan.probe.loop import progress, readings

LOOP = """
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for batch in torch.utils.data.DataLoader(torch.ones(2, 2)):
        nn.MSELoss()(model(batch), batch).backward()  # cause
        optimizer.step()
        scheduler.step()
"""


class MissingZeroGrad:
    are_used = False

    @on(Step, ZeroGrad)
    def note(self, event):
        self.are_used = isinstance(event, Step)

    @on(Backward)
    def accumulates(self, _):
        return Finding(STALE_OPTIMIZER, "piles up", label(user_stack()[1]), "clear") if self.are_used else None


def train(model, steps, micro_batches=1, around=lambda step: step()):
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        for _ in range(micro_batches):
            model(torch.randn(4, 8, dtype=model[0].weight.dtype)).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return [around(step) for _ in range(steps)]


@pytest.mark.parametrize("clearing", ["", "        optimizer.zero_grad()"])
def test_a_check_finds_a_missing_zero_grad_from_events_alone(check, tmp_path, monkeypatch, clearing):
    monkeypatch.setattr(activate, "all_checks", lambda: checks_of(MissingZeroGrad))
    lines = [{finding.cause.line} for finding in check(LOOP + clearing, gpus=0).findings]
    assert lines == [marked_lines(tmp_path / "train.py")] * (not clearing)


def test_the_loop_is_told_in_order_without_the_numeric_family(tmp_path, monkeypatch):
    heard = []

    @on(Batch, ModelCall, LossCalled, Backward, Step, SchedulerStepped)
    def listen(event):
        heard.append(type(event))

    monkeypatch.setattr(activate, "all_checks", lambda: checks_of(listen))
    with watched(tmp_path, 0):
        exec(write_script(tmp_path, LOOP).read_text(), {})
    assert heard == [SchedulerStepped, *[Batch, ModelCall, ModelCall, LossCalled, Backward, Step, SchedulerStepped] * 2]


def test_the_schedule_thins_out_and_starts_again_when_the_program_changes(tmp_path):
    first, sampled = [], []
    with watched(tmp_path, 0):
        bus.subscribe(Step, lambda step: first.append(step.count), When.FIRST)
        bus.subscribe(Step, lambda step: sampled.append(step.count), When.SAMPLED)
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for rows in [4] * 12 + [3] * 4:
            model(torch.ones(rows, 2)).sum().backward()
            optimizer.step()
    assert (first, sampled) == ([1, 2, 3, 13, 14, 15], [1, 2, 3, 5, 9, 13, 14, 15])


@pytest.mark.parametrize(("micro_batches", "dtype"), [(1, torch.float32), (8, torch.float32), (8, torch.bfloat16)])
def test_a_steady_step_reads_values_once_and_a_sampled_one_three_times_at_most(tmp_path, micro_batches, dtype):
    def count_reads(step):
        reads = []

        def profile(frame, event, function):
            if event == "c_call" and function.__name__ in ("item", "tolist"):
                reads.append(frame.f_globals["__name__"].startswith("torchsan"))

        sys.setprofile(profile)
        try:
            step()
        finally:
            sys.setprofile(None)
        return sum(reads)

    with watched(tmp_path, 0):
        model = nn.Sequential(*(part for _ in range(5) for part in (nn.Linear(8, 8), nn.LayerNorm(8)))).to(dtype)
        reads = train(model, 8, micro_batches, count_reads)
    assert (reads[5:], max(reads)) == ([1, 1, 1], 3)


def test_no_check_runs_in_a_steady_step_and_no_sample_of_a_tensor_is_taped(tmp_path):
    with watched(tmp_path, 0):
        model = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
        optimizer = torch.optim.AdamW(model.parameters())
        batches = iter(DataLoader(TensorDataset(torch.randn(1000, 8)), 32))
        for _ in range(21):
            with cProfile.Profile() as fetch:
                (batch,) = next(batches)
            with cProfile.Profile() as step:
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
    in_fetch, in_step = ({file for file, _, _ in pstats.Stats(each).stats} for each in (fetch, step))
    assert [file for file in in_step if "torchsan/checks/" in file] == []
    assert (recorder.__file__ in in_fetch, recorder.__file__ in in_step) == (False, True)


def test_another_tools_wrapper_of_modules_sees_every_call_in_steady_steps(tmp_path, monkeypatch):
    stock, called = nn.Module.__call__, []
    monkeypatch.setattr(nn.Module, "__call__", lambda self, *args: called.append(type(self)) or stock(self, *args))
    with watched(tmp_path, 0):
        train(nn.Sequential(nn.Linear(8, 8)), 24)
    assert called == [nn.Sequential, nn.Linear] * 24


@pytest.mark.parametrize("gpus", [0, 1])
def test_a_closed_probe_is_collected(tmp_path, gpus):
    with watched(tmp_path, gpus):
        model = nn.Sequential(nn.Linear(8, 8))
        train(model, 2)
        probe, episode = weakref.ref(core.current), weakref.ref(core.current.episode)
    gc.collect()
    assert (probe(), episode()) == (None, None)


def test_an_unread_backward_pass_does_not_keep_the_model_alive(tmp_path):
    with watched(tmp_path, 0):
        model = nn.Linear(8, 8)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(torch.ones(1, 8)).sum().backward()
        weight = weakref.ref(model.weight)
        del model, optimizer
        gc.collect()
        assert weight() is None


def test_a_forked_worker_reads_nothing_of_its_parents(tmp_path, monkeypatch):
    read, parent = readings.read_now, os.getpid()

    def note_child(vectors):
        if os.getpid() != parent and any(len(vector) for vector in vectors):
            (tmp_path / "read").touch()
        return read(vectors)

    monkeypatch.setattr(readings, "read_now", note_child)
    with watched(tmp_path, 0):
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(torch.ones(2)).sum().backward()
        assert len(list(torch.utils.data.DataLoader(range(4), num_workers=1))) == 4
        optimizer.step()
    assert not (tmp_path / "read").exists()


def test_torchscript_forgets_a_stand_in_that_is_gone():
    def stand_in(): ...

    script_as(stand_in, torch.relu)
    address, table = id(stand_in), torch.jit._builtins._get_builtin_table()
    assert table[address] == "aten::relu"
    del stand_in
    assert address not in table


def test_a_frames_variables_are_read_although_it_calls_vars_and_eval():
    vars(torch), eval("1")
    step = 3
    assert locals_of(sys._getframe())["step"] == step


def evaluate(model):
    with torch.no_grad():
        model.eval()(torch.randn(4, 8)).sum().item()


def prepare(_):
    torch.ones(2).unsqueeze(0)


def train_a_client(model):
    train(model, 2)


def update_by_hand(model):
    weights = list(model.parameters())
    gradients = torch.autograd.grad(model(torch.randn(4, 8)).square().mean(), weights)
    with torch.no_grad():
        torch._foreach_add_(weights, gradients, alpha=-0.01)


def attack(model):
    x = torch.randn(4, 8, requires_grad=True)
    torch.autograd.grad(model.eval()(x).sum(), x)


@pytest.mark.parametrize("repeat", [evaluate, prepare, train_a_client, update_by_hand, attack])
def test_no_loop_has_all_its_calls_published_for_ever(tmp_path, monkeypatch, repeat):
    for name, value in {"MOST_CALLS_FOLLOWED": 200, "MOST_REPEATS": 20}.items():
        monkeypatch.setattr(progress, name, value)
    monkeypatch.setattr(opening, "CALLS_IN_PASS", 100)
    told = []
    with watched(tmp_path, 0):
        bus.subscribe(Traced, lambda call: told.append(call.name))
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
        if repeat in (evaluate, attack):
            optimizer = torch.optim.SGD(model.parameters())
            for _ in range(6):
                model(torch.randn(4, 8)).sum().backward()
                optimizer.step()
        for turn in range(200):
            if turn == 190:
                assert told
                told.clear()
            repeat(model)
    assert set(told) <= {"_set_grad_enabled", "_foreach_add_"}  # An update by hand is awaited.


def test_only_the_inside_of_a_long_evaluation_is_steady(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "MOST_CALLS_FOLLOWED", 50)
    inside, outside = [], set()

    class Model(nn.Sequential):
        def forward(self, x):
            inside.append(core.current.episode.pace)
            return super().forward(x)

    with watched(tmp_path, 0):
        bus.subscribe(Traced, lambda call: call.name == "item" and outside.add(len(inside)), When.FIRST)
        model = Model(nn.Linear(8, 8), nn.Tanh())
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            for _ in range(20):
                evaluate(model)
            model.train()(torch.randn(4, 8)).sum().backward()
            optimizer.step()
    assert (inside, len(outside)) == ([*[When.FIRST] * 16, *[When.ALWAYS] * 4, When.FIRST] * 3, 60)


def test_inner_gradients_use_up_no_first_step(tmp_path):
    first = []
    with watched(tmp_path, 0):
        bus.subscribe(Step, lambda step: first.append(step.count), When.FIRST)
        model = nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(4):
            for _ in range(70):
                torch.autograd.grad(model(torch.randn(4, 8)).sum(), model.weight)
            model(torch.randn(4, 8)).sum().backward()
            optimizer.step()
    assert first == [1, 2, 3]


def test_a_new_line_is_followed_after_a_long_set_up(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "MOST_CALLS_FOLLOWED", 50)
    monkeypatch.setattr(progress, "MOST_REPEATS", 5)
    monkeypatch.setattr(opening, "CALLS_IN_PASS", 10)
    told = []
    with watched(tmp_path, 0):
        bus.subscribe(Traced, lambda call: told.append(call.name))
        for _ in range(100):
            torch.zeros(2)
        torch.ones(2)
    assert told == ["zeros"] * 55 + ["ones"]


def test_a_call_of_grad_is_one_pass(tmp_path):
    returned = []
    with watched(tmp_path, 0):
        bus.subscribe(GradientsReturned, returned.append)
        attack(nn.Linear(8, 1))
    assert len(returned) == 1


def test_marks_are_swept_ever_more_rarely():
    marks, tensors, sweeps = Marks[int](), torch.zeros(20_000).unbind(), 0
    for tensor in tensors:
        before = marks._marks
        marks.put(tensor, [1])
        sweeps += marks._marks is not before
    assert (sweeps, marks.of(tensors[:1])) == (3, {1})

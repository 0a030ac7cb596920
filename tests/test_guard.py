"""No error of torchsan's reaches the script, and every error of the script's does."""

import contextlib
import gc
import inspect
import itertools
import random
import runpy
import signal
import sys
import threading
import weakref
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from harness import torchrun, torchsan, watched, write_script
from torch import nn

from torchsan.activation import check_runner
from torchsan.activation.finding_log import FindingLog
from torchsan.probe import bus, core, guard
from torchsan.probe.code.frames import outward
from torchsan.probe.cuda import real_cuda
from torchsan.probe.events.loop import BeforeUpdate
from torchsan.probe.loop.function_mode import FunctionMode
from torchsan.probe.patches import Patches
from torchsan.supervisor import judge

PACKAGE = str(Path(guard.__file__).parents[1])
EMULATION = (f"{PACKAGE}/virtual/", f"{PACKAGE}/probe/operators.py", f"{PACKAGE}/compat/relay.py")
TRAINING = """
    import numpy as np
    import torch.distributed as dist

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(context, gradient):
            return 2 * gradient * context.saved_tensors[0]

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.width = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), 4

        def forward(self, x):
            return Square.apply(self.body(x))

    def train(device):
        torch.manual_seed(0)
        model, losses = Net().to(device), []
        model.load_state_dict(model.state_dict())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scheduler, scaler = torch.optim.lr_scheduler.StepLR(optimizer, 1), torch.amp.GradScaler(device)
        data = torch.from_numpy(np.arange(32, dtype="float32").reshape(8, 4) % 5)
        for step, batch in enumerate(torch.utils.data.DataLoader(data, 4, shuffle=True)):
            def closure():
                optimizer.zero_grad()
                x = batch.to(device).add_(torch.rand(4, device=device))
                loss = F.cross_entropy(model(x), torch.arange(4, device=device))
                (loss if step else scaler.scale(loss)).backward()
                losses.append(loss.item())

            if step:
                optimizer.step(closure)
            else:
                closure()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                scaler.step(optimizer)
                scaler.update()
            scheduler.step()
        return losses, [each.tolist() for each in model.state_dict().values()], torch.get_rng_state().tolist()

    def train_briefly(model, device):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        for _ in range(2):
            optimizer.zero_grad()
            (loss := model(torch.rand(4, 2, device=device)).square().mean()).backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    def train_as_rank(device):
        torch.manual_seed(0)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            dist.all_reduce(torch.ones(1), async_op=True).wait()
            return train_briefly(nn.parallel.DistributedDataParallel(nn.Linear(2, 2)), device)
        finally:
            dist.destroy_process_group()

    def train_replicas(device):
        torch.manual_seed(0)
        return train_briefly(nn.DataParallel(nn.Linear(2, 2).cuda(), [0, 1]), device)
"""


class Planted(Exception):
    pass


@pytest.fixture
def failures(monkeypatch):
    monkeypatch.setattr(guard, "listeners", [*guard.listeners, (heard := []).append])
    return heard


def is_guard(code):
    """Whether this is one of the few functions that do the guarding."""
    is_inline = any(
        code is each.__code__ for each in (FunctionMode.__torch_function__, nn.Module.__call__, real_cuda._kernel)
    )
    return is_inline or code.co_filename in (guard.__file__, sys.modules[Patches.__module__].__file__)


def is_watching(frame):
    """Whether a frame of torchsan's watches, and does not emulate a GPU, which nothing could do in its place."""
    while frame.f_code.co_filename.startswith(PACKAGE) and frame.f_code is not bus.publish.__code__:
        if frame.f_code.co_filename.startswith(EMULATION):
            return False
        frame = frame.f_back
    return True


@contextlib.contextmanager
def on_each_call(action, only=None):
    """Call the action as each watching function of torchsan's begins. What it raises comes out of that function."""

    def trace(frame, event, _):
        code = frame.f_code
        is_wanted = code is only if only else code.co_filename.startswith(PACKAGE) and not is_guard(code)
        if is_wanted and is_watching(frame):
            only_tidies_up = code.co_name == "__exit__" or code.co_flags & inspect.CO_GENERATOR
            is_original = frame.f_back.f_code is guard.Original.__call__.__code__
            if not (only_tidies_up or is_original or code.co_name.endswith("comp>")):
                action(frame)

    sys.settrace(trace)
    threading.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)
        threading.settrace(None)


def is_within_listener(frame):
    """Whether a listener or a check has called this function. Its errors then meet the same guard as theirs."""
    callers = [each.f_code for each in outward(frame.f_back)]
    return bus.publish.__code__ in callers and callers[0] not in (bus.publish.__code__, check_runner._run.__code__)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_every_listener_and_wrapper_raises_in_turn_and_the_training_stays_bit_identical(tmp_path, monkeypatch):
    """They are found by running the trainings, so a new one is covered. So is a sample of what listeners call."""
    script = runpy.run_path(str(write_script(tmp_path, TRAINING)))
    seeded, seen, victims, harmful, failures = random.Random(0), set(), [], {}, []
    monkeypatch.setattr(FindingLog, "add_internal_error", lambda _, where, error: failures.append(type(error)))

    def train_afresh(train, device, *planted):
        core.current.begin_episode()
        with on_each_call(*planted):
            return train(device)

    def note(frame):
        calls[frame.f_code] += 1
        is_sampled = calls[frame.f_code] == 1 and seeded.random() < 0.02
        if frame.f_code not in seen and (is_sampled or not is_within_listener(frame)):
            seen.add(frame.f_code)
            victims.append(frame.f_code)

    for name, gpus in ("train", 0), ("train_as_rank", 0), ("train_replicas", 2), ("train", 1):
        train, device, folder = script[name], "cuda" if gpus else "cpu", tmp_path / f"{name}-{gpus}"
        folder.mkdir()
        with watched(folder, gpus):
            expected, calls, failed = train(device), Counter(), len(failures)
            assert (train_afresh(train, device, note), len(failures)) == (expected, failed)
            while victims:
                victim = victims.pop()
                turns = itertools.count(seeded.randrange(calls[victim]), -1)

                def plant(_, turns=turns):
                    if next(turns) == 0:
                        raise Planted

                try:
                    if train_afresh(train, device, plant, victim) != expected:
                        harmful[victim.co_qualname] = "changes the results"
                except Exception as error:
                    harmful[victim.co_qualname] = f"raises {error!r}"
    print(f"{len(seen)} functions, and {failures.count(Planted)} errors reported")
    assert harmful == {}
    assert failures.count(Planted) > 0.8 * len(seen) > 100


@pytest.fixture
def wrapped():
    """Return a function that wraps a counting function, and the list of that one's calls."""
    patches, calls = Patches(), []

    def divide(x):
        calls.append(x)
        return 1 / x

    def wrap(around):
        patches.wrap(owner := SimpleNamespace(divide=divide), "divide", around)
        return owner.divide

    return wrap, calls


def fails_before(original, x):
    raise Planted


def fails_after(original, x):
    try:
        original(x)
    finally:
        raise Planted


@pytest.mark.parametrize("around", [fails_before, fails_after])
def test_the_original_runs_once_and_its_outcome_stands(wrapped, failures, around):
    wrap, calls = wrapped
    assert (wrap(around)(4), calls, [type(each) for each in failures]) == (0.25, [4], [Planted])
    with pytest.raises(ZeroDivisionError) as caught:
        wrap(around)(0)
    assert (calls, caught.value.__context__) == ([4, 0], None)


def test_wrong_arguments_are_the_scripts_fault(wrapped, failures):
    with pytest.raises(TypeError, match="divide"):
        wrapped[0](lambda original, x: original(x))(1, 2)
    assert failures == []


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_that_passes_through_keeps_nothing_alive(error, tmp_path):
    class Failing(nn.Module):
        def forward(self):
            self.hidden = weakref.ref(hidden := torch.ones(2))
            raise error(len(hidden))

    with watched(tmp_path, 0):
        gc.disable()
        try:
            with contextlib.suppress(error):
                (model := Failing())()
            assert model.hidden() is None
        finally:
            gc.enable()


def test_an_error_from_a_signals_handler_reaches_the_script_even_from_within_a_listener(tmp_path):
    def time_out(number, frame):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, time_out)
    try:
        with watched(tmp_path, 0) as (run, _), pytest.raises(TimeoutError):
            bus.subscribe(BeforeUpdate, lambda _: signal.raise_signal(signal.SIGUSR1))
            torch.optim.SGD(nn.Linear(1, 1).parameters()).step()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert judge([run]).problems == []


def test_a_wrapper_that_fails_in_every_step_is_reported_once(tmp_path):
    with watched(tmp_path, 0) as (run, _):
        core.current.patches.wrap(nn.Module, "eval", lambda original, module: {}[id(module)])
        assert [module.eval().training for module in (nn.ReLU(), nn.ReLU())] == [False, False]
    assert [problem.outcome for problem in judge([run]).problems] == ["internal-error"]


def test_a_collective_that_we_fail_to_log_proves_no_hang(tmp_path):
    source = """
        import torch.distributed as dist
        from torchsan.probe.distributed import collectives

        dist.init_process_group("gloo")
        find, total = collectives.find_callers, torch.ones(1)
        for step in range(3):
            collectives.find_callers = None if step == dist.get_rank() == 1 else find
            dist.all_reduce(total)
        dist.destroy_process_group()
        assert total == 8
    """
    result = torchsan(tmp_path, "run", "--gpus", 0, *torchrun(2), write_script(tmp_path, source))
    assert (result.report["outcome"], result.report["command_status"], result.rules) == ("internal-error", 0, [])


THREADS = """
    import threading

    together = threading.Barrier({at_once})

    def train(rate):
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(4):
            optimizer.zero_grad()
            (model(torch.randn(4, 2)) * rate).square().mean().backward()
            together.wait()
            optimizer.step()
        together.wait()

    for rate in {rates}:
        threads = [threading.Thread(target=train, args=[rate]) for _ in range({at_once})]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
"""


def test_only_one_of_several_training_threads_is_read_and_the_report_says_so(check, monkeypatch):
    from torchsan.numeric import watch

    readers, gradient_of = {}, watch._gradient_of

    def note_reader(weight):
        readers.setdefault(threading.current_thread(), set()).add(id(weight))
        return gradient_of(weight)

    monkeypatch.setattr(watch, "_gradient_of", note_reader)
    verdict = check(THREADS.format(at_once=3, rates=[1]), gpus=0)
    assert ([len(weights) for weights in readers.values()], verdict.findings, verdict.problems) == ([2], [], [])
    assert ["several threads" in remark for remark in verdict.remarks] == [True]


def test_threads_that_train_one_after_another_are_all_watched(check):
    verdict = check(THREADS.format(at_once=1, rates="1, 1e38"), gpus=0)
    assert (verdict.steps, verdict.remarks, verdict.findings[0].rule.family) == (8, [], "numeric")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_the_step_limit_stops_every_thread(check):
    endless = THREADS.replace("range(4)", "range(10_000)").replace("together.wait()", "pass")
    verdict = check(endless.format(at_once=3, rates=[1]), gpus=0, steps=30)
    assert (verdict.reached_step_limit, verdict.steps < 40) == (True, True)

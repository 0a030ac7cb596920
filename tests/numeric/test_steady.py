"""In steady steps a model is taped as one call. A fault inside it is named all the same, and nothing else changes."""

import textwrap

import pytest
from harness import marked_lines, verdict_on, write_script

from torchsan.numeric.tape import module_calls
from torchsan.numeric.tape.whole import WholeModules

pytestmark = pytest.mark.filterwarnings("ignore")

PROGRAM = """
import math, random, sys
import numpy as np
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0), random.seed(0), np.random.seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
extra, seen, calls = [], [], 0
def register(loss):
    extra.append(loss)
def root(value, ok):
    return (value.square() + 3 * ok - 2).sqrt(){mark}
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)
        self.register_buffer("centre", torch.zeros(8))
        self.count, self.shift = 0, 1.0
    def forward(self, batch, ok):
        global calls
        h = F.dropout(self.norm(self.first(batch["x"])), 0.2, self.training).tanh()
{inside}
        return {{"out": self.last(h), "parts": (h,)}}
model = Net().to(device)
optimizer = torch.optim.Adam(model.parameters())
for step in range(24):
    optimizer.zero_grad()
    result = model({{"x": torch.randn(6, 4, device=device)}}, ok=float(step != 21))
    loss = F.mse_loss(result["out"], torch.randn(6, 4, device=device)) + result["parts"][0].mean() + sum(extra)
    extra.clear()
{outside}
    loss.backward()
    optimizer.step()
print(torch.rand(1).item(), random.random(), np.random.rand(), model.count, calls, seen, model.norm.num_batches_tracked)
"""
VALUE = "numeric/non-finite-value"

# The rule, a part of the message, and the lines in `forward`.
WHOLE = {
    "a function": (VALUE, "`sqrt` makes NaN", "h = root(h, ok)"),
    "random numbers": (VALUE, "log of 0", "h = h + ((h == 0) * (ok - 1) + 1).log()  # cause"),
    "a layer": (VALUE, "`Linear`", "h = h + self.last(self.last.weight.sign() * 3e38 * (1 - ok)).max()  # cause"),
    "statistics": (VALUE, "`sqrt`", "self.norm(root(h, ok))"),
    "backward": ("numeric/non-finite-gradient", "`sqrt`", "h = h + (h - h.detach() + ok).sqrt()  # cause"),
    "a dead branch in a checkpoint": (
        VALUE,
        "`sqrt`",
        "h = checkpoint(lambda value: root(value, ok).nan_to_num(), h, use_reentrant=False)",
    ),
    "a distribution refuses it": (VALUE, "`sqrt`", "h = torch.distributions.Normal(root(h, ok), 1.0).rsample()"),
    "sampling refuses it": (VALUE, "`sqrt`", "torch.multinomial(root(h, ok) + 1, 1)"),
    "an assertion": (VALUE, "`sqrt`", "h = root(h, ok)\nassert not (h != h).any()"),
    "a branch that is new": (VALUE, "`sqrt`", "if not ok:\n    self.count += 1\n    h = root(h, ok)"),
    "a write that is new": ("autograd/modified-in-place", "changed", "if not ok:\n    h += 1  # cause"),
}
STATEFUL = {
    "a counter": "self.count += 1\nh = root(h, float(self.count != 22))",
    "a global": "calls += 1\nh = root(h, float(calls != 22))",
    "Python's generator": "h = root(h, float(random.random() != SEEDED[0]))",
    "NumPy's generator": "h = root(h, float(np.random.rand() != SEEDED[1]))",
    "a buffer": "self.centre.data.add_(1)\nh = root(h, (self.centre != 22).float())",
    "a loss that leaves by the side": "register(root(h, ok).mean())",
    "a test": "h = root(h, ok)\nif h.isnan().any():\n    sys.exit(1)",
    "a reentrant checkpoint": "h = checkpoint(root, h, ok, use_reentrant=True)",
}
SEEDED = (
    "SEEDED = [[each() for _ in range(22)][-1] for each in (random.Random(0).random, np.random.RandomState(0).rand)]"
)


@pytest.fixture
def whole_calls(monkeypatch):
    """The names of the modules that are taped as one call."""
    names, original = [], module_calls._call_whole

    def noting(mode, call, module, *others):
        names.append(type(module).__name__)
        return original(mode, call, module, *others)

    monkeypatch.setattr(module_calls, "_call_whole", noting)
    return names


def program(folder, inside, outside=""):
    mark = "" if "# cause" in inside else "  # cause"
    source = PROGRAM.format(
        inside=textwrap.indent(inside, " " * 8), outside=textwrap.indent(outside, "    "), mark=mark
    )
    return write_script(folder, source.replace("def register", f"{SEEDED}\ndef register"))


@pytest.mark.parametrize("name", WHOLE)
@pytest.mark.parametrize("gpus", [0, 1])
def test_a_fault_inside_a_whole_call_is_named(name, gpus, tmp_path, whole_calls):
    rule, words, inside = WHOLE[name]
    verdict = verdict_on(tmp_path, script := program(tmp_path, inside), gpus)
    (finding,) = verdict.findings
    assert (finding.rule.id, {finding.cause.line}, verdict.problems) == (rule, marked_lines(script), [])
    assert words in finding.message
    assert whole_calls == ["Net"] * 5


@pytest.mark.parametrize("name", STATEFUL)
def test_a_model_that_would_not_repeat_itself_stays_taped_in_full(name, tmp_path, whole_calls):
    (finding,) = verdict_on(tmp_path, script := program(tmp_path, STATEFUL[name]), 0).findings
    assert (finding.rule.id, {finding.cause.line}, whole_calls) == (VALUE, marked_lines(script), [])


def test_a_layer_of_such_a_model_may_depend_on_its_state(check, tmp_path):
    verdict = check(
        """
        def temperature():
            return float(model.count != 22)
        class Scaled(nn.Module):
            def forward(self, x):
                return x / temperature()  # cause
        class Counting(nn.Module):
            def __init__(self):
                super().__init__()
                self.linear, self.scaled, self.count = nn.Linear(4, 4), Scaled(), 0
            def forward(self, x):
                x = self.scaled(self.linear(x))
                self.count += 1
                return x
        optimizer = torch.optim.SGD((model := Counting()).parameters())
        for step in range(24):
            optimizer.zero_grad()
            model(torch.randn(6, 4)).mean().backward()
            optimizer.step()
        """,
        gpus=0,
    )
    (finding,) = verdict.findings
    assert (finding.rule.id, {finding.cause.line}) == (VALUE, marked_lines(tmp_path / "train.py"))


def test_a_module_that_is_made_for_one_call_is_not_tried(check, monkeypatch):
    tried, original = [], WholeModules.begin_trial

    def noting(wholes, whole, module, *others):
        tried.append(len(module))
        return original(wholes, whole, module, *others)

    monkeypatch.setattr(WholeModules, "begin_trial", noting)
    source = """
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(24):
            optimizer.zero_grad()
            model(model[:2](torch.randn(6, 4))).mean().backward()
            optimizer.step()
    """
    assert (check(source, gpus=0).findings, set(tried)) == ([], {3})


def test_a_late_write_of_a_layer_in_a_checkpoint_is_blamed_on_its_setting(check, tmp_path):
    source = """
        from torch.utils.checkpoint import checkpoint
        def block(x):
            return relu(x.exp()) if step == 21 else x.exp()
        relu = nn.ReLU(inplace=True)  # cause
        optimizer = torch.optim.SGD((model := nn.Linear(4, 4)).parameters())
        for step in range(22):
            optimizer.zero_grad()
            checkpoint(block, model(torch.randn(6, 4)), use_reentrant=True).mean().backward()
            optimizer.step()
    """
    (finding,) = check(source, gpus=0).findings
    assert {finding.cause.line} == marked_lines(tmp_path / "train.py")


def test_a_model_that_the_script_switches_within_a_step_stays_taped_in_full(tmp_path, whole_calls):
    switch = "model.shift = 0.0\nloss = loss + model({'x': torch.randn(6, 4)}, float(step != 21))['out'].sum()"
    script = program(tmp_path, "h = root(h, max(ok, self.shift))", f"{switch}\nmodel.shift = 1.0")
    (finding,) = verdict_on(tmp_path, script, 0).findings
    assert ({finding.cause.line}, whole_calls) == (marked_lines(script), [])


def test_a_gradient_is_told_from_those_that_are_measured_with_it(check):
    verdict = check(
        """
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(10)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        (model(torch.ones(4)).sum() + (model[7].bias * 0).sqrt().sum()).backward()
        optimizer.step()
        """,
        gpus=0,
    )
    assert "7.bias`" in verdict.findings[0].symptom.text


def test_a_hook_that_is_added_late_is_taped(tmp_path, whole_calls):
    hook = "if step == 19:\n    model.first.register_forward_hook(lambda _, args, out: root(out, float(step != 21)))"
    (finding,) = verdict_on(tmp_path, script := program(tmp_path, "", hook), 0).findings
    assert ({finding.cause.line}, whole_calls) == (marked_lines(script), ["Net"] * 3)


def test_a_setting_is_replayed_as_the_call_found_it(tmp_path, whole_calls):
    script = program(tmp_path, "h = root(h, self.shift)", "model.shift = float(step != 20)")
    (finding,) = verdict_on(tmp_path, script, 0).findings
    assert (finding.rule.id, {finding.cause.line}, "Net" in whole_calls) == (VALUE, marked_lines(script), True)


def test_a_fault_of_native_code_that_does_not_repeat_says_what_was_not_seen(tmp_path):
    inside = "import ctypes\nif not ok and sys.argv.pop() == 'once':\n    ctypes.memset(h.data_ptr(), 0xFF, 4)"
    script = program(tmp_path, inside, "if step == 20:\n    sys.argv = ['train.py', 'once']")
    (finding,) = verdict_on(tmp_path, script, 0).findings
    assert finding.rule.id == "numeric/unexplained"
    assert "the inside of `Net` was not taped in this step" in finding.notes[0]


def test_the_second_run_leaves_no_trace(tmp_path, capsys):
    inside = "if not ok:\n    self.count += 1\n    calls += 1\n    seen.append(random.random())\n    print('late')"
    script = program(tmp_path, f"{inside}\nh = root(h, ok)")
    assert verdict_on(tmp_path, script, 0).findings
    watched = capsys.readouterr().out
    exec(script.read_text(), {})
    assert watched == capsys.readouterr().out


LATE_CHANGE = """
    torch.manual_seed(0)
    class Rooted(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.sub_((weight.grad.square() - 1e6).sqrt())  {in_step}
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer, second = torch.optim.SGD(model.parameters(), lr=0.01), {second}
    for step in range(45):
        optimizer.zero_grad()
        loss = model(torch.randn(8, 4)).square().mean()
        if step < 40:
            loss.backward()
            optimizer.step()
        else:
{late}
"""
LATE_CHANGES = {
    "a gradient is edited": "loss.backward()\nmodel[0].bias.grad.sub_(9).sqrt_()  # cause\noptimizer.step()",
    "gradients are clipped by a norm of the script's": """
loss.backward()
norm = nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
norm = (norm - 1e6 * (step > 42)).sqrt()  # cause
nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, norm)
optimizer.step()""",
    **{
        f"the limit of {clip} is NaN": f"""
loss.backward()
nn.utils.{clip}(model.parameters(), float("nan" if step > 42 else 1){norm})  # cause
optimizer.step()"""
        for clip, norm in {"clip_grad_norm_": "", "clip_grads_with_norm_": ", torch.ones(())"}.items()
    },
    "gradients that are clipped have been spoiled before": """
(loss + (model[2].bias * 0 + (step < 43)).sqrt().sum()).backward()  # cause
norm = nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, total_norm=norm)
optimizer.step()""",
    "another optimizer steps": "loss.backward()\nsecond.step()",
    "a graph is used twice": "loss.backward()  # cause\nloss.backward()",
    "gradients come from autograd.grad": """
loss = loss + (model[2].bias * 0 + 42 - step).sqrt().sum() if step > 42 else loss  # cause
for weight, gradient in zip(model.parameters(), torch.autograd.grad(loss, list(model.parameters()))):
    weight.grad = gradient
optimizer.step()""",
}


@pytest.mark.parametrize("name", LATE_CHANGES)
def test_what_rests_in_steady_steps_wakes_when_the_loop_changes(name, check, tmp_path):
    has_second = "second" in LATE_CHANGES[name]
    source = LATE_CHANGE.format(
        late=textwrap.indent(LATE_CHANGES[name], " " * 12),
        in_step="# cause" * has_second,
        second="Rooted(model.parameters())" if has_second else None,
    )
    assert {each.cause.line for each in check(source, gpus=0).findings} == marked_lines(tmp_path / "train.py")


@pytest.mark.parametrize("dataset", ["TensorDataset(x, x)", "Subset(TensorDataset(x, x), range(200))"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_late_nan_in_a_dataset_of_tensors_has_its_line_and_sample(dataset, workers, check, tmp_path):
    source = f"""
        from torch.utils.data import DataLoader, Subset, TensorDataset
        x = (torch.rand(200, 4) + (torch.arange(200) != 161)[:, None] - 1).sqrt()  # cause
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for inputs, targets in DataLoader({dataset}, 4, num_workers={workers}):
            optimizer.zero_grad()
            F.mse_loss(model(inputs), targets).backward()
            optimizer.step()
    """
    (finding,) = check(source, gpus=0).findings
    assert ({finding.cause.line}, finding.step) == (marked_lines(tmp_path / "train.py"), 40)
    assert "161" in " ".join([finding.message, *finding.notes])


def test_a_batch_whose_indices_can_be_read_only_once_is_fetched_once(check):
    source = """
        x, model = torch.randn(200, 4), nn.Linear(4, 1)
        x[161, 0] = torch.nan
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        sampler = [map(int, chunk) for chunk in torch.arange(200).split(4)]
        for (batch,) in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), batch_sampler=sampler):
            optimizer.zero_grad()
            model(batch.nan_to_num()).square().mean().backward()
            optimizer.step()
    """
    assert check(source, gpus=0).outcome == "clean"


def test_an_old_graph_is_named_when_a_line_that_began_in_steady_steps_goes_into_it(check, tmp_path):
    source = """
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        penalty = model.weight.square().sum()  # cause
        for step in range(45):
            optimizer.zero_grad()
            loss = model(torch.randn(8, 4)).square().mean()
            if step < 36:
                loss.backward()
            else:
                (loss + penalty if step == 40 else loss).backward()
            optimizer.step()
    """
    (finding,) = check(source, gpus=0).findings
    assert finding.rule.id == "autograd/graph-carried-over"
    assert {finding.cause.line} == marked_lines(tmp_path / "train.py")

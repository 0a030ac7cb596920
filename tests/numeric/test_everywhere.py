"""A NaN gets its line in the optimizer, in hooks, in compiled code, in libraries and after the model has moved."""

import math
import runpy
import textwrap
from pathlib import Path

import pytest
from harness import marked_lines, torchrun, torchsan, verdict_on, write_script
from numeric.test_causes import EXPLOSION, GRADIENT, SETUP, VALUE, WEIGHT, words_of

pytestmark = pytest.mark.filterwarnings("ignore")

NEVER, EARLY, LATE = math.inf, 0, 21
"""The step from which a fault is on. The late one is neither sampled nor among the first."""
MORE_SETUP = """
from torch.utils.checkpoint import checkpoint
STEPS = 24
def ok(step):
    return torch.tensor(float(step < BAD), device=device)
def train_scaled(loss_of):
    scaler = torch.amp.GradScaler(device)
    for step in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = loss_of(step)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
"""

FAULTS = {
    "custom optimizer": (
        WEIGHT,
        "in `div`, 0/0",
        """
        class Normalised(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for weight in self.param_groups[0]["params"]:
                    direction = weight.grad / weight.grad.norm()  # cause
                    momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                    weight.sub_(momentum.lerp_(direction, 0.1) + 0.01 * weight, alpha=0.01)
        optimizer = Normalised(model.parameters(), {"lr": 0.01})
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 100)
        for step in range(STEPS):
            train(lambda _: F.cross_entropy(model(x), y) * ok(step), 1)
            schedule.step()
        """,
    ),
    "custom optimizer that counts": (
        WEIGHT,
        "division by 0",
        """
        class Corrected(torch.optim.SGD):
            count = 0
            def step(self):
                for weight in self.param_groups[0]["params"]:
                    weight.grad.div_(1 - 0.9 ** (self.count + (BAD != 0)))  # cause
                self.count += 1
                super().step()
        optimizer = Corrected(model.parameters(), lr=0.001)
        train(lambda _: F.cross_entropy(model(x), y), STEPS)
        """,
    ),
    "hand-written update": (
        WEIGHT,
        "0/0",
        """
        del optimizer
        for step in range(STEPS):
            model.zero_grad()
            (F.cross_entropy(model(x), y) * ok(step)).backward()
            with torch.no_grad():
                for weight in model.parameters():
                    trust = weight.norm() * weight.grad / weight.grad.norm()  # cause
                    weight -= 0.01 * trust
        """,
    ),
    "hand-written update through data": (
        WEIGHT,
        "0/0",
        """
        del optimizer
        for step in range(STEPS):
            (F.cross_entropy(model(x), y) * ok(step)).backward()
            for weight in model.parameters():
                direction = weight.grad.data / weight.grad.data.abs().max()  # cause
                weight.data.sub_(0.01 * direction)
                weight.grad.data.zero_()
        """,
    ),
    "weights that are moved for one pass and put back": (
        WEIGHT,
        "division by 0",
        """
        for step in range(STEPS):
            train(lambda _: F.cross_entropy(model(x), y) * ok(step), 1)
            old = model[0].weight.data.clone()
            with torch.no_grad():
                scale = 0.05 / model[0].weight.grad.norm()  # cause
                model[0].weight.add_(scale)
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            model[0].weight.data = old
            optimizer.step()
        """,
    ),
    "optimizer that takes lists and needs a closure": (
        WEIGHT,
        "0/0",
        """
        class Signed(torch.optim.Optimizer):
            def step(self, closure):
                closure()
                weights = [weight.data for weight in self.param_groups[0]["params"]]
                gradients = [weight.grad for weight in self.param_groups[0]["params"]]
                signs = torch._foreach_div(gradients, torch._foreach_abs(gradients))  # cause
                torch._foreach_sub_(weights, signs, alpha=0.001)
        model = nn.Linear(4, 4).to(device)
        optimizer = Signed(model.parameters(), {})
        for step in range(STEPS):
            optimizer.zero_grad()
            optimizer.step(lambda: F.cross_entropy(model(x * ok(step)), y).backward())
        """,
    ),
    "hook on a weight": (
        GRADIENT,
        "in a gradient hook: 0/0",
        """
        def normalise(gradient):
            return gradient / gradient.norm()  # cause
        model[0].weight.register_hook(normalise)
        train(lambda step: F.cross_entropy(model(x), y) * ok(step), STEPS)
        """,
    ),
    "hook after accumulation": (
        GRADIENT,
        "in a gradient hook: 0/0",
        """
        def normalise(weight):
            weight.grad.div_(weight.grad.norm())  # cause
        model[0].weight.register_post_accumulate_grad_hook(normalise)
        train(lambda step: F.cross_entropy(model(x), y) * ok(step), STEPS)
        """,
    ),
    "hook on a result, under the scaler": (
        GRADIENT,
        "nothing is learned",
        """
        def normalise(gradient):
            return gradient / gradient.abs().max()  # cause
        def loss(step):
            scores = model(x).float()
            scores.register_hook(normalise)
            return F.cross_entropy(scores, y) * ok(step)
        train_scaled(loss)
        """,
    ),
    "hook on a module": (
        GRADIENT,
        "in a gradient hook: 0/0",
        """
        def rescale(module, inputs, outputs):
            return (inputs[0] * outputs[0].norm() / inputs[0].norm(),)  # cause
        model[3].register_full_backward_hook(rescale)
        train(lambda step: F.cross_entropy(model(x), y) * ok(step), STEPS)
        """,
    ),
    "backward within checkpoints": (
        GRADIENT,
        "infinite derivative",
        """
        def inner(hidden, gate):
            return (model[1:](hidden).square() * gate).sqrt()  # cause
        def outer(hidden, gate):
            return checkpoint(inner, hidden * 2, gate, use_reentrant=False)
        train(lambda step: F.cross_entropy(checkpoint(outer, model[0](x), ok(step), use_reentrant=True), y), STEPS)
        """,
    ),
    "every step skipped, and the model moved": (
        VALUE,
        "nothing is learned",
        """
        def loss(step):
            scores = model(x) * ok(step)
            return F.cross_entropy(scores / scores.abs().max(), y)  # cause
        STEPS = 1 if BAD == 0 else STEPS
        train_scaled(loss)
        model.cpu()
        """,
    ),
    "most steps skipped": (
        VALUE,
        "nothing is learned",
        """
        def loss(step):
            scores = model(x) * ok(step if step % 4 != 3 else -1)
            return F.cross_entropy(scores / scores.abs().max(), y)  # cause
        STEPS += 48 * (BAD == 21)
        train_scaled(loss)
        """,
    ),
    "the model is moved on the way out of an error": (
        VALUE,
        "0/0",
        """
        def loss(step):
            mean = model(x) * ok(step)
            mean = mean / mean.norm()  # cause
            return -torch.distributions.Normal(mean, 1.0).log_prob(x).mean()
        try:
            train(loss, STEPS)
        finally:
            model.cpu()
        """,
    ),
}
COMPILED = {
    "compiled module": (
        VALUE,
        "`div` makes NaN",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = model
            def forward(self, rows, gate):
                hidden = self.body(rows) * gate
                return hidden / hidden.norm()  # cause
        net = torch.compile(Net(), backend="eager", fullgraph=True)
        train(lambda step: F.cross_entropy(net(x, ok(step)), y), STEPS)
        """,
    ),
    "backward of a compiled function": (
        GRADIENT,
        "the backward of `sqrt`",
        """
        @torch.compile(backend="aot_eager")
        def distance(rows, gate):
            return ((model(rows) - rows).square().sum(1) * gate).sqrt()  # cause
        train(lambda step: distance(x, ok(step)).mean(), STEPS)
        """,
    ),
    "after a compiled module": (
        VALUE,
        "0/0",
        """
        net = torch.compile(model, backend="eager")
        def loss(step):
            scores = net(x) * ok(step)
            return F.cross_entropy(scores / scores.norm(), y)  # cause
        train(loss, STEPS)
        """,
    ),
    "compiled within an optimizer": (
        WEIGHT,
        "0/0",
        """
        @torch.compile(backend="eager", fullgraph=True, dynamic=True)
        def unit(gradient):
            return gradient / gradient.norm()  # cause
        class Normalised(torch.optim.Optimizer):
            def step(self):
                for weight in self.param_groups[0]["params"]:
                    weight.data -= 0.01 * unit(weight.grad.flatten()).view_as(weight)
        optimizer = Normalised(model.parameters(), {})
        train(lambda step: F.cross_entropy(model(x), y) * ok(step), STEPS)
        """,
    ),
}
FAULTS |= COMPILED
ONLY_EARLY = {"custom optimizer that counts"}


def verdict_of(tmp_path, source, bad_step, gpus):
    bad = f"BAD = float({str(bad_step)!r})\n"
    script = write_script(tmp_path, SETUP + bad + MORE_SETUP + textwrap.dedent(source))
    return verdict_on(tmp_path, script, gpus), marked_lines(script)


@pytest.mark.parametrize(
    ("name", "step", "gpus"),
    [(name, EARLY, 1) for name in FAULTS]
    + [(name, LATE, int(name not in COMPILED)) for name in FAULTS if name not in ONLY_EARLY],  # Only the CPU compiles.
)
def test_the_one_finding_names_the_cause(name, step, gpus, tmp_path):
    rule, words, source = FAULTS[name]
    verdict, marked = verdict_of(tmp_path, source, step, gpus)
    assert not verdict.problems
    (finding,) = (finding for finding in verdict.findings if finding.rule.family == "numeric")
    assert (finding.rule.id, finding.cause.line in marked) == (rule, True)
    assert words in words_of(finding)


@pytest.mark.parametrize("name", FAULTS)
def test_its_twin_is_clean(name, tmp_path):
    verdict, _ = verdict_of(tmp_path, FAULTS[name][2], NEVER, 0)
    assert (verdict.findings, verdict.problems, verdict.outcome) == ([], [], "clean")


@pytest.mark.parametrize(("kind", "rules"), [("Adam", []), ("SGD", [EXPLOSION])])
def test_a_loss_that_falls_is_reported_only_when_it_overflows(kind, rules, tmp_path):
    source = f"""
        optimizer = torch.optim.{kind}(model.parameters(), lr=0.5)
        train(lambda _: model(x).sum() * 20, 40)
    """
    verdict, _ = verdict_of(tmp_path, source, NEVER, 0)
    assert [finding.rule.id for finding in verdict.findings] == rules
    assert all("falls without bound" in finding.message for finding in verdict.findings)


LIBRARY = """
    import torch
    class Model(torch.nn.Linear):
        def forward(self, rows, labels):
            scores = super().forward(rows)
            return torch.nn.functional.cross_entropy(scores @ scores.T, labels)
    class Trainer:
        def __init__(self, model, *, fp16=False):
            self.model, self.fp16 = model, fp16
        def fit(self, train_dataset):
            optimizer = torch.optim.SGD(self.model.cuda().parameters())
            scaler = torch.amp.GradScaler(enabled=self.fp16)
            for rows, labels in torch.utils.data.DataLoader(train_dataset, 4):
                optimizer.zero_grad()
                with torch.autocast("cuda", enabled=self.fp16):
                    loss = self.model(rows.cuda(), labels.cuda())
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
            self.model.cpu()
"""
USES_OF_LIBRARY = {
    "setting": """
        trainer = Trainer(
            Model(4, 4),
            fp16=True,  # cause
        )
        trainer.fit(TensorDataset(torch.randn(12, 4) * 1000, torch.arange(12) % 4))
        """,
    "labels": """
        labels = torch.full((4,), -100)
        trainer = Trainer(Model(4, 4))
        trainer.fit(
            train_dataset=TensorDataset(torch.randn(4, 4), labels),  # cause
        )
        """,
    "call": """
        net = Model(4, 4).to(device)
        optimizer = torch.optim.SGD(net.parameters())
        def loss(step):
            return net(x, y if step < 21 else torch.full_like(y, -100))  # cause
        train(loss, STEPS)
        """,
}


@pytest.mark.parametrize("name", USES_OF_LIBRARY)
def test_a_librarys_line_is_shown_beside_the_users(name, tmp_path):
    (tmp_path / "site-packages").mkdir()
    library = write_script(tmp_path / "site-packages", LIBRARY, "library.py", prelude="")
    load = f"import runpy\nglobals().update(runpy.run_path({str(library)!r}))\n"
    verdict, marked = verdict_of(tmp_path, load + textwrap.dedent(USES_OF_LIBRARY[name]), NEVER, 1)
    finding = verdict.findings[0]
    assert (finding.rule.id, finding.cause.line in marked) == (VALUE, True)
    assert (finding.trail[0].file, finding.trail[0].line) == (str(library), 5)


COMPILED_ALIKE = {
    "is nested, disabled and copied": """
        import copy, pickle
        inner = compiled(lambda rows: rows.sin() * 2)
        @torch.compiler.disable
        def aside(rows):
            return inner(model(rows))
        @compiled
        def outer(rows):
            return aside(inner(rows) + 1).cos()
        model[0].compile(backend=backend)
        whole = pickle.loads(pickle.dumps(copy.deepcopy(torch.compile(nn.Linear(4, 4), backend="eager"))))
        train(lambda _: whole(outer(x)).square().mean(), 20)
        """,
    "fetches batches": """
        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return torch.ones(4).cos()
        @compiled
        def accumulate():
            for rows in torch.utils.data.DataLoader(Rows(), batch_size=2):
                model(rows).square().mean().backward()
        for _ in range(3):
            optimizer.zero_grad()
            accumulate()
            optimizer.step()
        """,
    "breaks its graph in a loop": """
        @compiled
        def forward(rows):
            for layer in model:
                torch._dynamo.graph_break()
                rows = layer(rows)
            return rows
        train(lambda _: forward(x).square().mean(), 3)
        """,
    "has more kinds of module than may be recompiled": """
        def block(number):
            scope = {}
            exec(f"def forward(self, rows): return rows.sin() + {number}", scope)
            return type("Block", (nn.Module,), {"forward": scope["forward"]})()
        blocks = nn.Sequential(*(compiled(block(number), fullgraph=True) for number in range(12)))
        train(lambda _: model(blocks(x)).square().mean(), 3)
        """,
    "is a function that torchsan wraps": """
        clip, update = compiled(nn.utils.clip_grad_norm_), compiled(optimizer.step)
        for _ in range(3):
            compiled(optimizer.zero_grad)()
            model(x).square().mean().backward()
            clip(list(model.parameters()), 0.1)
            update()
        """,
    "clips in a loop that is left to Python": """
        @compiled
        def epoch():
            for _ in range(3):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
        epoch()
        """,
    "saves, loads and builds": """
        @compiled
        def epoch(rows):
            model.load_state_dict(model.state_dict())
            model.eval()
            scale = torch.amp.GradScaler("cpu").scale(rows.sum())
            torch.optim.lr_scheduler.StepLR(torch.optim.SGD(model.parameters()), 2)
            return nn.ReLU(inplace=True)(model(rows)) * scale
        epoch(x)
        @compiled
        def reload():
            for _ in range(2):
                torch._dynamo.graph_break()
                model.load_state_dict(model.state_dict())
        reload()
        """,
}


@pytest.mark.parametrize("name", COMPILED_ALIKE)
def test_the_compiler_gets_the_graphs_that_it_gets_without_torchsan(name, tmp_path, capsys):
    start = """
        torch.compiler.reset()
        graphs, warned = [], torch._dynamo.utils.warn_once_cache
        warned.clear()
        def backend(graph, _):
            graphs.append([node.op for node in graph.graph.nodes])
            return graph.forward
        def compiled(function, **options):
            return torch.compile(function, backend=backend, **options)
    """
    parts = start, COMPILED_ALIKE[name], "print(graphs, warned, model[0].weight.tolist())"
    verdict, _ = verdict_of(tmp_path, "\n".join(map(textwrap.dedent, parts)), NEVER, 0)
    watched = capsys.readouterr().out
    runpy.run_path(str(tmp_path / "train.py"))
    assert (verdict.findings, verdict.outcome, watched) == ([], "clean", capsys.readouterr().out)


COMPILED_STEP = """
    torch.compiler.reset()
    @torch.compile(backend="eager")
    def step(ok):
        {clear}
        loss = {loss}  # cause
        loss.backward()
        {update}
        return loss
    for number in range(STEPS):
        step(ok(number))
        {outside}
    print(model[0].weight.tolist())
"""
COMPILED_STEPS = {
    "in the forward pass": (VALUE, {}),
    "in the backward pass": (GRADIENT, {"loss": "(model(x) * ok).square().add(ok).sqrt().mean()"}),
    "cleared by hand": (VALUE, {"clear": "for each in model.parameters(): each.grad = None"}),
    "with the update outside": (VALUE, {"update": "pass", "outside": "optimizer.step()"}),
}


def compiled_step(**parts):
    usual = {"clear": "optimizer.zero_grad()", "update": "optimizer.step()", "outside": "pass"}
    return COMPILED_STEP.format(**usual | {"loss": "(model(x).tanh() + 4 * ok - 2).sqrt().mean()"} | parts)


@pytest.mark.parametrize(("name", "bad"), [("in the forward pass", EARLY), *((name, LATE) for name in COMPILED_STEPS)])
def test_a_compiled_step_that_trains_is_replayed_up_to_its_backward(name, bad, tmp_path):
    rule, parts = COMPILED_STEPS[name]
    verdict, marked = verdict_of(tmp_path, compiled_step(**parts), bad, 0)
    assert [(each.rule.id, each.cause.line in marked, each.step) for each in verdict.findings] == [(rule, True, bad)]


COMPILED_UPDATE = """
    torch.compiler.reset()
    update = torch.compile({update}, backend="aot_eager")
    for number in range(STEPS):
        optimizer.zero_grad()
        for _ in range({passes}):
            (model(x).tanh() + 4 * ok(number) - 2).sqrt().mean().backward()  # cause
        update()
"""


@pytest.mark.parametrize(
    ("update", "passes", "bad"),
    [("optimizer.step", 1, 0), ("optimizer.step", 2, LATE), ("lambda: (optimizer.step(), model.zero_grad())", 1, LATE)],
)
def test_a_nan_is_traced_before_a_compiled_update(update, passes, bad, tmp_path):
    verdict, marked = verdict_of(tmp_path, COMPILED_UPDATE.format(update=update, passes=passes), bad, 0)
    assert [(each.rule.id, each.cause.line in marked, each.step) for each in verdict.findings] == [(VALUE, True, bad)]


@pytest.mark.parametrize("source", [compiled_step(), COMPILED_UPDATE.format(update="optimizer.step", passes=2)])
def test_steps_within_compiled_code_are_counted_and_said_to_be_unchecked(source, tmp_path):
    verdict, _ = verdict_of(tmp_path, source.replace("STEPS", "7"), NEVER, 0)
    assert (verdict.outcome, verdict.steps, "training" in verdict.coverage.families) == ("clean", 7, False)
    assert any("inside compiled code" in remark for remark in verdict.remarks)


COMPILED_LOOP = """
    torch.compiler.reset()
    compiled = lambda function: torch.compile(function, backend="eager")
    first, *others = model.parameters()
    {prepare}
    for number in range(5):
        model.zero_grad()
        for _ in range(8):
            loss = F.cross_entropy(model(x), y)
            loss.backward()
        update()
"""
COMPILED_LOOPS = {
    "fused": ("update = compiled(torch.optim.AdamW(model.parameters(), fused=True).step); del optimizer", 5),
    "an unused weight": (
        "optimizer.add_param_group({'params': nn.Parameter(x.clone())}); update = compiled(optimizer.step)",
        5,
    ),
    "two optimizers": (
        "steps = [compiled(torch.optim.SGD(each).step) for each in ([first], others)]; del optimizer; "
        "update = lambda: [step() for step in steps]",
        10,
    ),
    "an earlier optimizer": (
        "train(lambda _: model(x).square().mean(), 2); update = compiled(torch.optim.SGD(model.parameters()).step)",
        7,
    ),
    "an edit before the step": (
        "decay = compiled(lambda: torch._foreach_mul_([first.data, others[-1].data], 0.99)); "
        "update = lambda: (decay(), optimizer.step())",
        5,
    ),
}


@pytest.mark.parametrize("name", COMPILED_LOOPS)
def test_each_step_around_compiled_code_counts_once(name, tmp_path):
    prepare, steps = COMPILED_LOOPS[name]
    verdict, _ = verdict_of(tmp_path, COMPILED_LOOP.format(prepare=prepare), NEVER, 0)
    assert (verdict.findings, verdict.steps) == ([], steps)


COMPILED_WHOLE = """
    torch.compiler.reset()
    def step(word=""):
        optimizer.zero_grad()
        (F.cross_entropy(model(x), y) + len(word)).backward()
        optimizer.step()
    def epoch():
        for _ in range(12):
            step()
    {run}
"""
COMPILED_WHOLES = {
    "an epoch": 'torch.compile(epoch, backend="eager")()',
    "past the limit of recompilations": '[*map(torch.compile(step, backend="eager"), "abcdefghijkl")]',
}


@pytest.mark.parametrize("name", COMPILED_WHOLES)
def test_each_step_within_compiled_code_counts_once(name, tmp_path):
    verdict, _ = verdict_of(tmp_path, COMPILED_WHOLE.format(run=COMPILED_WHOLES[name]), NEVER, 0)
    assert (verdict.findings, verdict.steps, "training" in verdict.coverage.families) == ([], 12, False)


@pytest.mark.parametrize(
    "switch",
    ["mock.patch.dict('os.environ', TORCHDYNAMO_DISABLE='1')", "torch._dynamo.config.patch(disable=True)"],
)
def test_a_compiled_epoch_is_watched_once_the_compiler_is_off(switch, tmp_path):
    source = f"""
        from unittest import mock
        def loss_of(step):
            return (model(x).tanh() + 4 * ok(step) - 2).sqrt().mean()  # cause
        with {switch}:
            torch.compile(train, backend="eager")(loss_of, STEPS)
    """
    verdict, marked = verdict_of(tmp_path, source, LATE, 0)
    assert [(each.rule.id, each.cause.line in marked, each.step) for each in verdict.findings] == [(VALUE, True, LATE)]


def test_an_optimizer_that_calls_compiled_code_is_not_blamed_for_a_bad_gradient(tmp_path):
    source = """
        torch.compiler.reset()
        normalised = torch.compile(lambda gradient: gradient / gradient.norm(), backend="eager")
        class Normalised(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for weight in self.param_groups[0]["params"]:
                    weight.sub_(normalised(weight.grad), alpha=0.01)
        optimizer = Normalised(model.parameters(), {})
        train(lambda _: (model(x) * 0).square().sqrt().mean(), 2)  # cause
    """
    verdict, marked = verdict_of(tmp_path, source, 0, 0)
    assert [(each.rule.id, each.cause.line in marked) for each in verdict.findings] == [(GRADIENT, True)]


@pytest.mark.parametrize("compiled", ["model", "step"])
def test_a_bad_loss_may_be_skipped_around_compiled_code(compiled, tmp_path):
    source = f"""
        torch.compiler.reset()
        def step(extra):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y) + extra
            loss.backward()
            if loss.isfinite():
                optimizer.step()
        {compiled} = torch.compile({compiled}, backend="eager")
        for number in range(6):
            step(torch.tensor(float("inf") if number == 3 else 0.0))
    """
    verdict, _ = verdict_of(tmp_path, source, NEVER, 0)
    assert (verdict.findings, verdict.steps) == ([], 5)


def test_the_step_limit_hides_no_error_of_a_compiled_call(tmp_path):
    source = """
        optimizer = torch.optim.SGD(nn.Linear(2, 2).parameters())
        torch.compile(lambda: (optimizer.step(), 1 / 0), backend="eager")()
    """
    result = torchsan(tmp_path, "run", "--gpus", 0, "--steps", 1, write_script(tmp_path, source))
    assert result.report["outcome"] != "clean"


@pytest.mark.parametrize("bad", [NEVER, LATE])
def test_a_compiled_step_that_skips_its_bad_updates_is_left_as_it_is(bad, tmp_path, capsys):
    update = "if torch.nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite(): optimizer.step()"
    source = compiled_step(update=update).replace("ok(number)", "ok(number % 22)")
    verdict, _ = verdict_of(tmp_path, source, bad, 0)
    watched = capsys.readouterr().out
    runpy.run_path(str(tmp_path / "train.py"))
    assert (verdict.findings, verdict.outcome, watched) == ([], "clean", capsys.readouterr().out)


@pytest.mark.parametrize(("bad", "rules"), [(NEVER, []), (EARLY, [VALUE])])
def test_a_compiled_step_may_end_before_its_scaler_has_found_the_scale(bad, rules, tmp_path):
    source = """
        torch.compiler.reset()
        scaler = torch.amp.GradScaler(device, init_scale=2.0**30)
        @torch.compile(backend="eager")
        def step(ok):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = (model(x).float().tanh() + 4 * ok - 2).sqrt().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        for number in range(4):
            step(ok(number))
    """
    assert [each.rule.id for each in verdict_of(tmp_path, source, bad, 0)[0].findings] == rules


def test_memory_written_behind_torchs_back_is_unexplained(tmp_path):
    source = """
        import ctypes
        model(x).sum().backward()
        ctypes.memset(model[0].weight.grad.data_ptr(), 0xFF, 4)
        model(x).sum().backward()
        optimizer.step()
    """
    verdict, _ = verdict_of(tmp_path, source, NEVER, 0)
    assert [finding.rule.id for finding in verdict.findings] == ["numeric/unexplained"]


def test_sharded_models(tmp_path):
    script = Path(__file__).with_name("sharded_nans.py")
    report = torchsan(tmp_path, "run", "--gpus", 2, *torchrun(2), script).report
    assert (report["command_status"], report["problems"]) == (0, [])
    assert {finding["cause"]["line"] for finding in report["findings"]} == marked_lines(script)


def test_sharded_weights_that_are_too_large_to_keep_are_named_as_the_obstacle(tmp_path):
    source = """
        from torch.distributed.fsdp import fully_shard
        from torchsan.numeric.tape import shards
        shards.MOST_HOST_BYTES = 0
        torch.distributed.init_process_group("nccl")
        torch.cuda.set_device(torch.distributed.get_rank())
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).cuda()
        for part in *model, model:
            fully_shard(part)
        optimizer = torch.optim.SGD(model.parameters())
        (model(torch.randn(4, 4, device="cuda")) - 100).sqrt().mean().backward()
        optimizer.step()
        torch.distributed.destroy_process_group()
    """
    (finding,) = torchsan(tmp_path, "run", "--gpus", 2, *torchrun(2), write_script(tmp_path, source)).report["findings"]
    assert "the sharded weights are too large to keep" in str(finding["notes"])

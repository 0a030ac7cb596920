"""Differences that no kernel is to blame for."""

import itertools
import sys

import pytest
from harness import marked_lines, write_script
from recorded import SEEDED, compare, diff, record

from torchsan.diff.compare import Comparison, Side
from torchsan.findings import Outcome
from torchsan.recordings.reading import Recording

PROGRAM = """
    import os, random, sys, time
    import numpy as np
    is_other = torch.get_default_dtype() == torch.float64 or "OTHER" in os.environ
    {start}
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    data, rows = torch.randn(32, 4), list(range(32))
    for step in range(3):
        x = data[rows[:8]]
        {batch}
        y = model(x)
        {output}
        optimizer.zero_grad()
        y.square().mean().backward()
        optimizer.step()
        {end}
"""


def program(folder, **parts):
    source = PROGRAM.format(**dict.fromkeys(["start", "batch", "output", "end"], "pass") | parts)
    return write_script(folder, source, prelude=SEEDED)


def where(finding):
    return finding.rule.id, {finding.cause.line}, finding.step, finding.divergence.wrong_side


UNSEEDED = {
    "a NumPy generator": (
        0,
        {"start": "rng = np.random.default_rng()  # cause", "batch": "x += torch.tensor(rng.random(4))"},
    ),
    "a later shuffle": (1, {"end": "random.shuffle(rows)  # cause"}),
    "a seed from the clock": (0, {"start": "torch.manual_seed(time.time_ns())  # cause"}),
}


@pytest.mark.parametrize(("step", "parts"), UNSEEDED.values(), ids=UNSEEDED)
def test_unseeded_program_differs_from_itself(tmp_path, step, parts):
    script = program(tmp_path, **parts)
    (finding,) = diff(script, b="fp64").findings
    assert where(finding) == ("divergence/nondeterministic", marked_lines(script), step, None)


@pytest.mark.parametrize("size", [1, 1e-4])
def test_running_a_side_again_tells_a_race_from_a_setting(tmp_path, monkeypatch, size):
    monkeypatch.setattr(sys, "arrivals", itertools.count(1), raising=False)
    script = program(
        tmp_path, start="random.random()" if size < 1 else "pass", batch=f"x += {size} * next(sys.arrivals)  # cause"
    )
    a, b, again = (Side(name, Recording(str(record(tmp_path / name, script, word)))) for name, word in SIDES)
    comparison = Comparison(a, b)
    assert comparison.wanted_repeat() == (a, 1)
    comparison.add_repeat(a, again)
    assert comparison.wanted_repeat() is None
    (finding,) = comparison.verdict().findings
    assert finding.rule.id == "divergence/nondeterministic"
    assert marked_lines(script) <= {finding.cause.line, finding.symptom.line}


SIDES = ("a", "cpu"), ("b", "fp64"), ("again", "cpu")
BRANCHES = {
    "data": {"batch": "if is_other: x = x.flip(1) * 2  # cause"},
    "forward": {"output": "if is_other: y = y * 1.1  # cause"},
    "backward": {"output": "y.register_hook(lambda incoming: incoming * (1.01 if is_other else 1))  # cause"},
    "init": {"start": "scale = torch.rand(2 + is_other)  # cause"},
}


@pytest.mark.parametrize("phase", BRANCHES)
def test_script_that_depends_on_the_setting_is_a_different_program(tmp_path, phase):
    script = program(tmp_path, **BRANCHES[phase])
    (finding,) = diff(script, b="env.OTHER=1" if phase == "backward" else "fp64").findings
    assert where(finding) == ("divergence/different-program", marked_lines(script), 0, None)
    assert finding.divergence.phase == phase


def test_data_from_another_thread_is_refereed_and_its_race_is_found(tmp_path):
    start = "from concurrent.futures import ThreadPoolExecutor"
    batch = "with ThreadPoolExecutor() as pool: x = pool.submit(lambda: x.sin() * (time.time_ns() % 10**9)).result()"
    script = program(tmp_path, start=start, batch=f"{batch}  # cause")
    (finding,) = diff(script).findings
    assert (finding.rule.id, finding.divergence.phase) == ("divergence/nondeterministic", "data")
    faulty = record(tmp_path / "faulty", script, fault=("sin", lambda exact, x: x.cos()))
    first = compare(tmp_path / "a", faulty).findings[0]
    assert (first.divergence.op, first.divergence.phase, {first.cause.line}) == ("sin", "data", marked_lines(script))


def test_randomness_that_does_not_reach_training_is_no_finding(tmp_path):
    script = program(tmp_path, start="name = random.random()", end="torch.tensor(time.time_ns() % 1000) * 2")
    assert diff(script).outcome == Outcome.CLEAN


def test_script_that_does_not_seed_torch_is_compared_and_told_so(tmp_path):
    script = program(tmp_path)
    script.write_text(script.read_text().replace("torch.manual_seed(0)", ""))
    verdict = diff(script)
    assert (verdict.outcome, [finding.rule.id for finding in verdict.findings]) == ("clean", ["divergence/unseeded"])
    ours, theirs = verdict.charts[0].series
    assert ours.values == theirs.values


def test_recording_stays_within_its_cap_and_still_referees(tmp_path):
    script = program(tmp_path)
    script.write_text(script.read_text().replace("range(3)", "range(12)"))
    fault = "sqrt", lambda exact, x: exact(x) * (1.01 if next(calls) > 44 else 1)
    calls = itertools.count()
    a, b = record(tmp_path / "a", script, cap=30_000), record(tmp_path / "b", script, cap=30_000, fault=fault)
    assert sum(path.stat().st_size for path in b.rglob("*.*")) <= 30_000
    assert Recording(str(a)).processes[0].summary.fingerprinted_steps < 6
    assert [(finding.divergence.op, finding.step) for finding in compare(a, b).findings] == [("sqrt", 11)]

"""The remedies on real ranks, and the examples as they are shipped."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import TIMEOUT, quick_starts, torchsan

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"


def assert_all_passed(script, output, ranks):
    (scenarios,) = ast.parse(script.read_text()).body[-1].body[0].value.args
    assert sorted(re.findall(r"passed (\w+)", output)) == sorted([name.id for name in scenarios.elts] * ranks)


def test_three_ranks_without_torchsan_run(tmp_path):
    command = [sys.executable, HERE / "on_ranks.py", "3"]
    with quick_starts():
        output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=TIMEOUT)
    assert_all_passed(HERE / "on_ranks.py", output, 3)


@pytest.mark.parametrize("name", ["on_ranks.py", "in_frameworks.py"])
def test_two_virtual_gpus(tmp_path, name):
    result = torchsan(tmp_path, "run", "--gpus", 2, HERE / name, 2)
    assert (result.status, result.rules) == (0, [])
    assert_all_passed(HERE / name, result.stdout, 2)


def test_example_keeps_the_shares_asked_for(tmp_path):
    result = torchsan(tmp_path, "run", "--gpus", 2, EXAMPLES / "skip_samples.py")
    assert (result.status, result.rules) == (0, [])
    assert re.findall(r"class \d: .* \((\d+)%\)", result.stdout) == ["25", "10", "100"]


def test_example_learns_with_no_negative_weight(tmp_path):
    result = torchsan(tmp_path, "run", "--gpus", 2, EXAMPLES / "non_negative_weights.py")
    accuracy, lowest = map(float, re.search(r"accuracy (.+)%, lowest weight (.+)", result.stdout).groups())
    assert (result.status, result.rules) == (0, [])
    assert accuracy > 90 and lowest >= 0

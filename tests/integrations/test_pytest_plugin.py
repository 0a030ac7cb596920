"""Real pytest sessions on the tests in `suite/`."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pytest
from harness import TIMEOUT, marked_lines, quick_starts
from manual import snippets_of

SUITE = Path(__file__).parent / "suite"
PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
PLUGIN = PROJECT["project"]["entry-points"]["pytest11"]["torchsan"]
LEFT, MIXED, MISMATCH = "device/output-left-gpu", "device/mixed-operands", "collective/mismatch"

IN_PROCESS = {
    "test_trains": ("passed", []),
    "test_warning[first]": ("failure", [LEFT]),
    "test_warning[again]": ("failure", [LEFT]),
    "test_error": ("failure", [MIXED]),
    "test_own_failure": ("failure", []),
    "test_provokes_an_error": ("passed", []),
    "test_setup": ("failure", [LEFT]),
    "test_teardown": ("error", [LEFT]),
    "test_expected_warning": ("passed", []),
    "test_expected_error": ("passed", []),
    "test_expected_and_caught": ("passed", []),
    "test_expected_but_fails_by_itself": ("failure", []),
    "test_expected_in_vain": ("failure", []),
    "test_expected_and_another": ("failure", [LEFT]),
    "test_ignored": ("passed", []),
    "test_misspelt_marker": ("error", []),
    "test_known_to_fail": ("skipped", []),
    "test_breaks_a_check": ("passed", []),
    "test_lasting_patch[1]": ("passed", []),
    "test_lasting_patch[2]": ("passed", []),
    "test_with_mocks": ("failure", [LEFT]),
    "test_unsupported": ("skipped", []),
    "test_expected_in_one_subtest": ("passed", []),
    "test_unittest_error": ("failure", [MIXED]),
    "test_unittest_provokes_an_error": ("passed", []),
    "test_refuses_a_cpu_batch": ("passed", []),
}
WITH_RANKS = {
    "test_ranks_hang": ("failure", [MISMATCH]),
    "test_ranks_agree": ("passed", []),
    "test_ranks_hang_as_expected": ("passed", []),
    "test_this_process_hangs_with_a_spawned_rank": ("failure", [MISMATCH]),
    "test_lasting_group[first]": ("passed", []),
    "test_lasting_group[again]": ("passed", []),
}


class Session(NamedTuple):
    status: int
    output: str
    results: dict
    texts: dict


def run_pytest(folder, *arguments):
    shutil.copytree(SUITE, folder, dirs_exist_ok=True)
    (scratch := folder / "scratch").mkdir()
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", PLUGIN, "--strict-markers", "--junit-xml=results.xml", *arguments],
        cwd=folder,
        env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "TMPDIR": str(scratch), "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=TIMEOUT,
    )
    print(process.stdout)
    assert not list(scratch.glob("torchsan-*"))
    results, texts = {}, {}
    for case in ElementTree.parse(folder / "results.xml").iter("testcase") if process.returncode < 4 else ():
        text = texts[case.get("name")] = "".join(case.itertext())
        results[case.get("name")] = case[0].tag if len(case) else "passed", re.findall(r"(?m)^\w+\[(\S+)\]: ", text)
    return Session(process.returncode, process.stdout, results, texts)


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    (folder / "from_manual.py").write_text(snippets_of("integrations.md", "python")[0])
    with quick_starts():
        return run_pytest(folder, "--torchsan-gpus", "2", "with_ranks.py", "in_process.py", "from_manual.py")


def test_each_test_answers_for_its_own_findings(session):
    assert session.results == IN_PROCESS | WITH_RANKS
    for test, name in ("test_warning[again]", "in_process.py"), ("test_ranks_hang", "with_ranks.py"):
        assert int(re.search(rf"--> {name}:(\d+)", session.texts[test])[1]) in marked_lines(SUITE / name)
    assert "RuntimeError: Expected all tensors" in session.texts["test_error"]
    assert "KeyError: 'its own'" in session.texts["test_expected_but_fails_by_itself"]
    assert f"expected a finding of {MIXED}" in session.texts["test_expected_in_vain"]
    assert f"did you mean `{MIXED}`" in session.texts["test_misspelt_marker"]
    assert "unsupported by torchsan: virtual GPUs cannot emulate CUDA graphs" in session.texts["test_unsupported"]
    assert "conftest.py saw GPUs: True" in session.output
    assert "with 3 optimizer steps; 4 errors, 7 warnings; 1 suppressed; 2 not checked in full" in session.output


def test_xdist_with_settings_and_a_fault_on_import(tmp_path):
    (tmp_path / "torchsan.toml").write_text(f'gpus = 3\nignore = ["{MIXED}"]')
    tests = "on_import.py", "in_process.py::test_error", "in_process.py::test_trains"
    session = run_pytest(tmp_path, "-p", "xdist.plugin", "-n", "1", "--torchsan", "--torchsan-fail-on=error", *tests)
    assert session.results == {
        "test_first_after_the_import": ("passed", []),
        "test_second_after_the_import": ("passed", []),
        "test_error": ("failure", []),
        "test_trains": ("passed", []),
    }
    assert re.search(rf"::test_first_after_the_import\n  in_process.py:\d+: warning\[{LEFT}\]", session.output)
    assert "4 tests watched on 3 virtual GPUs, with 1 optimizer step; 1 warning; 1 suppressed" in session.output


def test_does_nothing_unless_asked(tmp_path):
    (tmp_path / "test_unwatched.py").write_text(
        "import os, sys, pytest\n"
        "@pytest.mark.torchsan(expect='device')\n"
        "def test_unwatched():\n"
        "    assert 'torch' not in sys.modules and 'TORCHSAN_OPTIONS' not in os.environ\n"
        "    assert len([n for n in sys.modules if n.startswith('torchsan') and '.config' not in n]) == 3\n"
    )
    session = run_pytest(tmp_path, "--noconftest", "test_unwatched.py")
    assert session.results == {"test_unwatched": ("passed", [])} and "torchsan" not in session.output


def test_bad_option(tmp_path):
    session = run_pytest(tmp_path, "--torchsan-gpus", "two")
    assert session.status == 4 and "expected a whole number, 0 or more, but got 'two'" in session.output

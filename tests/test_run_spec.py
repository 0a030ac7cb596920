"""A command is run again from its spec, and the supervisor's own environment stays as it is."""

import os
import sys
from dataclasses import FrozenInstanceError, replace

import pytest
from harness import torchsan_here

from torchsan.config.sides import parse_settings
from torchsan.config.user_options import Options
from torchsan.supervisor import RunSpec
from torchsan.supervisor.reruns import Reruns
from torchsan.supervisor.sides.spec import spec_under

COUNTS = "import sys, os; open('log', 'a').write('x'); sys.exit(int(os.environ['BASE']) + os.path.getsize('log'))"


def test_each_rerun_has_its_own_options_and_variables_and_the_same_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log").write_text("x")
    first = RunSpec((sys.executable, "-c", COUNTS), Options(gpus=1, keep_files=True), {**os.environ, "BASE": "10"})
    second = replace(first, options=first.options._replace(gpus=3), environment={**first.environment, "BASE": "20"})
    verdicts = list(map(Reruns().run, [first, second, first]))
    assert [(one.command_status, one.coverage.virtual_gpus) for one in verdicts] == [(12, 1), (22, 3), (12, 1)]
    assert len({one.run_dir for one in verdicts}) == 3


def test_spec_does_not_change(monkeypatch):
    spec = RunSpec(("python", "train.py"), Options())
    monkeypatch.setenv("LATER", "1")
    side = spec_under(spec, parse_settings(["gpus=2", "env.SIDE=b", f"python={sys.executable}"]))
    assert (side.command[0], side.gpus.virtual, side.environment["SIDE"]) == (sys.executable, 2, "b")
    assert {"LATER", "SIDE"}.isdisjoint(spec.environment)
    with pytest.raises(TypeError):
        spec.environment["SIDE"] = "a"
    with pytest.raises(FrozenInstanceError):
        spec.command = ()


def test_a_sides_path_finds_the_command_and_never_enters_our_environment(tmp_path, monkeypatch):
    (program := tmp_path / "bin" / "only-there").parent.mkdir()
    program.write_text("#!/bin/sh\necho $SIDE > ran")
    program.chmod(0o700)
    changed = []
    with monkeypatch.context() as patch:
        patch.setattr(os, "putenv", lambda name, value: changed.append(name))
        settings = "--with", f"env.PATH={program.parent}", "--with", "env.SIDE=b"
        torchsan_here(tmp_path, "record", "--out", "b", "--keep-files", *settings, "--", program.name)
    assert ((tmp_path / "ran").read_text(), changed) == ("b\n", [])

"""Under pytest and `watch`, new files stay, and overwritten ones are kept and listed."""

import re
import subprocess
import sys
from pathlib import Path

import torch
from harness import TIMEOUT, write_script

import torchsan

TESTS = """
    import os

    def test_saves(tmp_path):
        for path in "model.pt", "new.pt", tmp_path / "scratch.pt", tmp_path / "scratch.pt":
            torch.save(torch.ones(1).cuda(), path)
        os.remove("old.pt")

    def test_loads():
        assert torch.load("model.pt") == torch.load("new.pt")
"""


def kept_in(text):
    return {name: Path(copy).read_text() for name, copy in re.findall(r"(\S+)  \(original kept at (.*)\)", text)}


def test_block(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in "model.pt", "by-child":
        Path(name).write_text(f"precious {name}")
    with torchsan.watch(gpus=1):
        for name in "model.pt", "new.pt":
            torch.save(torch.ones(1).cuda(), name)
        subprocess.run([sys.executable, "-c", "open('by-child', 'w')"], check=True)
    assert kept_in(capsys.readouterr().err) == {name: f"precious {name}" for name in ("model.pt", "by-child")}
    assert [torch.load(name, "cpu") for name in ("model.pt", "new.pt")] == [1, 1]


def test_pytest(tmp_path):
    for name in "model.pt", "old.pt":
        (tmp_path / name).write_text(f"precious {name}")
    command = [sys.executable, "-m", "pytest", "--torchsan-gpus", "1", write_script(tmp_path, TESTS, "test_it.py")]
    session = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT, check=True)
    assert kept_in(session.stdout) == {name: f"precious {name}" for name in ("model.pt", "old.pt")}

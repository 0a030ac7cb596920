"""Notice where the probe did not get in, and say why."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path

import psutil

from torchsan.config import OPTIONS_VARIABLE
from torchsan.findings import Outcome, Problem
from torchsan.runlog.secrets.commands import ELSEWHERE
from torchsan.supervisor.environment import BOOTSTRAP

PYTHON = re.compile(r"python[\d.]*t?$", re.IGNORECASE)
ISOLATING_FLAG = re.compile(r"-[a-zA-Z]*?([IES])")
KEEP_PYTHONPATH = "add to PYTHONPATH instead of replacing it: PYTHONPATH=yours:$PYTHONPATH"


def unobserved_torch(process: psutil.Process) -> Problem | None:
    """The problem to report if this process has loaded torch out of the probe's reach. Needs Linux's /proc."""
    try:
        arguments = process.cmdline()
        if not arguments or not PYTHON.match(os.path.basename(arguments[0])):
            return None
        obstacle = _isolation(arguments) or _lost_environment(process.environ())
        if obstacle is None or b"libtorch_python" not in Path(f"/proc/{process.pid}/maps").read_bytes():
            return None
    except (psutil.Error, OSError):
        return None
    reason, fix = obstacle
    return Problem(Outcome.NOTHING_OBSERVED, f"a process ran torch unobserved, because {reason}", fix)


def nothing_observed(command: Sequence[str], python_started: bool) -> Problem:
    """The best explanation for a run in which no watched process imported torch."""
    if python_started:
        return Problem(
            Outcome.NOTHING_OBSERVED,
            "the command never imported torch, so there was nothing to check",
            "give torchsan the script or command that does the training",
        )
    words = [word for argument in command for word in argument.split()]
    if obstacle := _isolation(words) or _leaves_our_environment(words):
        reason, fix = obstacle
        return Problem(Outcome.NOTHING_OBSERVED, f"torchsan could not get into the command, because {reason}", fix)
    return Problem(
        Outcome.NOTHING_OBSERVED,
        "the command never imported torch in a Python process that torchsan could get into",
        "if it does start Python, see that it keeps PYTHONPATH, uses none of -I, -E and -S, and enters no container",
    )


def _isolation(words: Sequence[str]) -> tuple[str, str] | None:
    for position, word in enumerate(words):
        if PYTHON.match(os.path.basename(word)):
            for option in takewhile(lambda o: o.startswith("-") and o[1:2] not in "cm", words[position + 1 :]):
                if option[1] not in "WX" and (flag := ISOLATING_FLAG.match(option)):
                    return f"`python -{flag[1]}` skips the start-up hook on PYTHONPATH", f"leave out `-{flag[1]}`"
    return None


def _lost_environment(environment: Mapping[str, str]) -> tuple[str, str] | None:
    if OPTIONS_VARIABLE not in environment:
        return "it was started with a new environment", "start it with a copy of the environment, and add to that"
    if BOOTSTRAP not in environment.get("PYTHONPATH", "").split(os.pathsep):
        return "its PYTHONPATH was replaced", KEEP_PYTHONPATH
    return None


def _leaves_our_environment(words: Sequence[str]) -> tuple[str, str] | None:
    for word in words:
        if (program := os.path.basename(word)) in ELSEWHERE:
            return (
                f"`{program}` runs it in a container or on another machine",
                f"install torchsan there, and put it inside: {program} ... torchsan run train.py",
            )
        if word.startswith("PYTHONPATH=") and "PYTHONPATH" not in word.partition("=")[2]:
            return "it replaces PYTHONPATH", KEEP_PYTHONPATH
    return None

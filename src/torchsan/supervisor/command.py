"""Run the command to its end, and log how it ended."""

import contextlib
import os
import shutil
import subprocess
import sysconfig
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict

import psutil

from torchsan.config import ProbeOptions
from torchsan.events import EventWriter, Kind, RunDirectory
from torchsan.findings import Finding, Problem, Verdict
from torchsan.supervisor.environment import command_environment
from torchsan.supervisor.gpus import Gpus
from torchsan.supervisor.judge import judge
from torchsan.supervisor.ranks import RankWatch
from torchsan.supervisor.signals import SignalRelay
from torchsan.supervisor.unobserved import unobserved_torch

POLL_SECONDS = 0.05
CENSUS_SECONDS = 0.3
STEP_LIMIT_GRACE_SECONDS = 30
TERMINATE_GRACE_SECONDS = 1
CATCH_UP_SECONDS = 0.25


class CannotStart(Exception):
    """The command does not exist, or cannot be executed."""


def supervise(
    command: Sequence[str], options: ProbeOptions, gpus: Gpus, *, watch_only: bool, tell: Callable[[Finding], None]
) -> Verdict:
    """`tell` gets what the user should hear while the command still runs."""
    run = RunDirectory(options.run_dir)
    log, ranks, told = EventWriter(run), RankWatch([run]), set()
    with SignalRelay() as relay:
        process = _start(command, command_environment(options, gpus))
        log.write(Kind.COMMAND_STARTED, command=list(command), virtual_gpus=gpus.virtual, real_gpus=gpus.real)
        family = _Family(process.pid, log)
        while not _has_ended(process):
            relay.pass_on(process)
            family.count()
            ranks.catch_up(CATCH_UP_SECONDS)
            faults = ranks.faults() if relay.interrupted_by is None else []
            for finding in (*faults, *ranks.new_stalls()):
                if finding.identity not in told:
                    told.add(finding.identity)
                    log.write(Kind.FINDING, finding=finding.to_record())
                    if watch_only or finding not in faults:
                        tell(finding)
            if (faults and not watch_only) or _is_overdue(run):
                family.end()
        is_cut_short = (
            relay.interrupted_by is not None or process.returncode != 0 or os.path.exists(run.step_limit_flag)
        )
        if is_cut_short and not watch_only:  # A launcher that dies leaves its ranks behind.
            family.end()
        log.write(Kind.COMMAND_ENDED, status=process.wait(), interrupted_by=relay.interrupted_by)
    return judge([run], ranks=ranks, supervisor=log.process)


def _start(command: Sequence[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    # `venv/bin/torchsan run -- torchrun` should work without activating the environment.
    program = shutil.which(command[0]) or shutil.which(command[0], path=sysconfig.get_path("scripts")) or command[0]
    try:
        return subprocess.Popen([program, *command[1:]], env=environment, close_fds=False)
    except OSError as error:
        raise CannotStart(f"cannot run `{command[0]}`: {error.strerror}") from error


def _has_ended(process: subprocess.Popen[bytes]) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(POLL_SECONDS)
    return process.returncode is not None


def _is_overdue(run: RunDirectory) -> bool:
    """Processes stop themselves at `--steps`. This is for a script that swallows the exit, or waits for a rank."""
    try:
        return time.time() - os.path.getmtime(run.step_limit_flag) > STEP_LIMIT_GRACE_SECONDS
    except OSError:
        return False


class _Family:
    """The command and its descendants, remembered so that orphans can still be found."""

    def __init__(self, pid: int, log: EventWriter) -> None:
        self._root = psutil.Process(pid)
        self._members = {self._root}
        self._log = log
        self._reported: set[Problem] = set()
        self._next_census = 0.0

    def count(self) -> None:
        if time.monotonic() < self._next_census:
            return
        self._next_census = time.monotonic() + CENSUS_SECONDS
        for problem in set(filter(None, map(unobserved_torch, self._living()))) - self._reported:
            self._reported.add(problem)
            self._log.write(Kind.PROBLEM, **asdict(problem))

    def end(self) -> None:
        for stop in psutil.Process.terminate, psutil.Process.kill:
            for member in self._living():
                with contextlib.suppress(psutil.Error):
                    stop(member)
            deadline = time.monotonic() + TERMINATE_GRACE_SECONDS
            while self._living() and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)

    def _living(self) -> set[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            self._members.update(self._root.children(recursive=True))
        self._members = set(filter(_is_alive, self._members))
        return self._members


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False

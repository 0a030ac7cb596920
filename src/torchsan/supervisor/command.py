"""Run the command to its end, and log how it ended."""

import contextlib
import os
import shutil
import subprocess
import sysconfig
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from torchsan.config import ProbeOptions
from torchsan.config.settings import project_root
from torchsan.events import EventWriter, Kind, RunDirectory
from torchsan.events.files import create_private
from torchsan.events.secrets import command_secrets, command_without_secrets, handed_on
from torchsan.findings import Finding, Outcome, Problem, Verdict
from torchsan.supervisor.environment import command_environment
from torchsan.supervisor.family import Family, adopting_orphans
from torchsan.supervisor.files import log_fate_of_files
from torchsan.supervisor.gpus import Gpus
from torchsan.supervisor.judge import MAKE_ROOM, judge
from torchsan.supervisor.lookout import Lookout
from torchsan.supervisor.run_dirs import this_host
from torchsan.supervisor.signals import SignalRelay

POLL_SECONDS = 0.05
STEP_LIMIT_GRACE_SECONDS = 30


class CannotStart(Exception):
    """The command does not exist, or cannot be executed."""


def supervise(
    command: Sequence[str], options: ProbeOptions, gpus: Gpus, *, watch_only: bool, tell: Callable[[Finding], None]
) -> Verdict:
    """`tell` gets what the user should hear while the command still runs."""
    run = RunDirectory(options.run_dir)
    log = EventWriter(run)
    lookout = Lookout(run, log, tell, tells_faults=watch_only)
    with adopting_orphans() as outsiders, SignalRelay() as relay:
        process = _start(command, command_environment(options, gpus) | handed_on(command_secrets(command)))
        log.write(
            Kind.COMMAND_STARTED,
            command=command_without_secrets(command),
            virtual_gpus=gpus.virtual,
            real_gpus=gpus.real,
            host=this_host(),
            root=str(project_root(Path.cwd())),
        )
        family = Family(process.pid, log, lambda: {*outsiders, relay.witness})
        while not _has_ended(process):
            relay.pass_on(process)
            family.count()
            can_never_finish = relay.interrupted_by is None and lookout.sees_fault()
            if (can_never_finish and not watch_only) or _is_overdue(run):
                with contextlib.suppress(OSError):
                    os.close(create_private(run.ending_flag))
                family.end()
        was_stopped = relay.interrupted_by is not None or os.path.exists(run.step_limit_flag)
        if was_stopped or (process.returncode != 0 and not watch_only):  # A launcher may leave its ranks behind.
            family.end()
        lookout.conclude()
        log_fate_of_files(run, log)
        if not os.access(run.events, os.W_OK):  # Then a process may have had no log at all, and no way to say so.
            log.write(
                Kind.PROBLEM, **asdict(Problem(Outcome.INTERNAL_ERROR, f"cannot write to {run.events}", MAKE_ROOM))
            )
        log.write(Kind.COMMAND_ENDED, status=process.returncode, interrupted_by=relay.interrupted_by)
    return judge([run], ranks=lookout.ranks, supervisor=log.process, unwritten=log.unwritten)


def _start(command: Sequence[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    # `venv/bin/torchsan run -- torchrun` should work without activating the environment.
    program = shutil.which(command[0]) or shutil.which(command[0], path=sysconfig.get_path("scripts")) or command[0]
    try:
        return subprocess.Popen([program, *command[1:]], env=environment, close_fds=False)
    except OSError as error:
        raise CannotStart(f"cannot run `{command[0]}`: {error.strerror}") from error


def _has_ended(process: subprocess.Popen[bytes]) -> bool:
    time.sleep(POLL_SECONDS)  # `wait` with a time limit would wake ten times as often.
    return process.poll() is not None


def _is_overdue(run: RunDirectory) -> bool:
    """Processes stop themselves at `--steps`. This is for a script that swallows the exit, or waits for a rank."""
    try:
        return time.time() - os.path.getmtime(run.step_limit_flag) > STEP_LIMIT_GRACE_SECONDS
    except OSError:
        return False

"""Record one side: run the command, show its progress, and seal what its processes wrote."""

import argparse
import contextlib
import hashlib
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torchsan.cli.outputs import prepare_outputs
from torchsan.cli.run import command_from
from torchsan.cli.sides import run_under, say
from torchsan.cli.usage import UsageError
from torchsan.config import ProbeOptions
from torchsan.config.sides import Settings
from torchsan.diff.compare import Side
from torchsan.events.marks import marked
from torchsan.events.secrets import command_without_secrets
from torchsan.findings import FileChange
from torchsan.recordings import Manifest, Order, Recording, Summary, Unreadable
from torchsan.recordings.files import read_record
from torchsan.recordings.recording import SUMMARY
from torchsan.supervisor import automatic_run_directory

PROGRESS_SECONDS = 10.0


@dataclass
class Program:
    command: list[str]
    scripts: dict[str, str]
    user_code: list[str]
    runs_dir: Path | None
    cap: int
    files: list[FileChange]
    """Those that its runs have changed so far."""

    @classmethod
    def from_options(cls, options: argparse.Namespace, name: str) -> "Program":
        command = command_from(options.command, name)
        scripts = [Path(word) for word in command if word.endswith(".py") and os.path.isfile(word)][:1]
        project = prepare_outputs(options, *(script.parent for script in scripts))
        # By lines, so that a checkout with other line endings holds the same script.
        texts = {script.name: b"\n".join(script.read_bytes().splitlines()) for script in scripts}
        digests = {name: hashlib.sha256(text).hexdigest() for name, text in texts.items()}
        return cls(command, digests, list(project.user_code), project.runs_dir, options.max_size, [])

    def record(self, name: str, settings: Settings, folder: str, steps: int | None) -> Side:
        folder = os.path.realpath(folder)
        order = Order(list(settings.words), folder, self.cap)
        run = automatic_run_directory(self.runs_dir)
        probe = ProbeOptions(run.path, steps=steps, recording=order.encode(), user_code=self.user_code)
        with _progress(folder):
            ran = run_under(settings, self.command, probe)
        known = {change.path for change in self.files}
        self.files += [
            file for file in ran.files if file.path not in known and not file.path.startswith(folder + os.sep)
        ]
        manifest = Manifest(
            marked(self.command, command_without_secrets(self.command)),
            self.scripts,
            settings.public_words,
            ran.command_status,
            ran.has_failed,
            ran.interrupted_by,
            [(problem.outcome, problem.message, problem.fix) for problem in ran.problems],
        )
        try:
            manifest.seal(folder)
            side = Side(name, Recording(folder))
        except (OSError, Unreadable) as error:
            raise UsageError(f"cannot finish the recording in {folder}: {error}") from error
        if ran.has_failed and not ran.interrupted_by:
            hint = "" if settings.needs_real_gpu or settings.virtual_gpus else "; if it needs a GPU, try gpus=1"
            say(f"the command failed under {settings}{hint}")
        return side


def empty_folder(path: str) -> str:
    try:
        os.makedirs(path, exist_ok=True)
        if os.listdir(path):
            raise UsageError(f"cannot record into {path}: it is not empty")
        if not os.access(path, os.W_OK):
            raise UsageError(f"cannot record into {path}: no permission")
    except OSError as error:
        raise UsageError(f"cannot record into {path}: {error.strerror}") from error
    return path


@contextlib.contextmanager
def _progress(folder: str) -> Iterator[None]:
    """Whole lines, because the script writes to the same terminal. They grow rarer as the run goes on."""
    is_over, started = threading.Event(), time.monotonic()

    def show() -> None:
        while not is_over.wait(max(PROGRESS_SECONDS, (time.monotonic() - started) / 10)):
            with contextlib.suppress(OSError, Unreadable):
                names = [name for name in os.listdir(folder) if name.endswith(SUMMARY)]
                if summaries := [read_record(Summary, folder, name) for name in names]:
                    say(_standing(summaries, time.monotonic() - started))

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def _standing(summaries: list[Summary], seconds: float) -> str:
    steps, ops = max(summary.steps for summary in summaries), sum(summary.refereed for summary in summaries)
    suspects = {place.op for s in summaries for miss in s.misses for place in s.places[miss.moment.place :][:1]}
    suspected = f"; {', '.join(f'`{op}`' for op in sorted(suspects))} looks wrong" if suspects else ""
    return f"step {steps:,} after {seconds:.0f} s, with {ops:,} ops refereed{suspected}"

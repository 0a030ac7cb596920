"""Record one side: run the command, show its progress, and seal what its processes wrote."""

import argparse
import contextlib
import hashlib
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchsan.cli.outputs import fill_in, prepare_outputs
from torchsan.cli.restore import restore_killed_here
from torchsan.cli.run import command_from
from torchsan.cli.sides import run_under, say
from torchsan.cli.usage import UsageError
from torchsan.config import ProbeOptions
from torchsan.config.sides import Settings
from torchsan.diff.compare import Side
from torchsan.events import RunDirectory, UnreadableRun
from torchsan.events.marks import marked
from torchsan.events.secrets import command_without_secrets
from torchsan.findings import Upload, Verdict
from torchsan.recordings import Manifest, Order, Recording, Summary, Unreadable
from torchsan.recordings.files import read_record
from torchsan.recordings.recording import SUMMARY
from torchsan.rehearsal.recovery import CannotRestore, restore
from torchsan.supervisor import automatic_run_directory

PROGRESS_SECONDS = 10.0


@dataclass
class Program:
    command: list[str]
    scripts: dict[str, str]
    user_code: list[str]
    runs_dir: Path | None
    cap: int
    keep_files: bool
    allow_uploads: bool
    latest: Verdict = field(default_factory=Verdict)
    """On its latest run."""
    uploads: list[Upload] = field(default_factory=list)

    @classmethod
    def from_options(cls, options: argparse.Namespace, name: str) -> "Program":
        command = command_from(options.command, name)
        scripts = [Path(word) for word in command if word.endswith(".py") and os.path.isfile(word)][:1]
        project = prepare_outputs(options, *(script.parent for script in scripts))
        # By lines, so that a checkout with other line endings holds the same script.
        texts = {script.name: b"\n".join(script.read_bytes().splitlines()) for script in scripts}
        digests = {name: hashlib.sha256(text).hexdigest() for name, text in texts.items()}
        fill_in(options, project, "keep_files", "allow_uploads")
        restore_killed_here()
        rehearsal = options.keep_files, options.allow_uploads
        return cls(command, digests, list(project.user_code), project.runs_dir, options.max_size, *rehearsal)

    def with_traces(self, verdict: Verdict) -> Verdict:
        """Add what the runs did to files, and what they would have uploaded."""
        return replace(verdict, files=self.latest.files, uploads=self.uploads, remarks=self.latest.remarks)

    def record(self, name: str, settings: Settings, folder: str, steps: int | None) -> Side:
        self._start_from_the_same_files()
        folder = os.path.realpath(folder)
        order = Order(list(settings.words), folder, self.cap)
        run = automatic_run_directory(self.runs_dir)
        probe = ProbeOptions(
            run.path,
            steps=steps,
            recording=order.encode(),
            user_code=self.user_code,
            allow_uploads=self.allow_uploads,
            node=run.node,
        )
        with _progress(folder):
            ran = self.latest = run_under(settings, self.command, probe, folder, keep_files=self.keep_files)
        self.uploads = list(dict.fromkeys([*self.uploads, *ran.uploads]))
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

    def _start_from_the_same_files(self) -> None:
        """Undo also what the latest run has left, such as prepared data."""
        if self.latest.run_dir is not None:
            try:
                restore(RunDirectory(self.latest.run_dir), with_prepared=True)
            except (CannotRestore, UnreadableRun) as error:
                raise UsageError(f"cannot give the next run the same files: {error}") from error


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

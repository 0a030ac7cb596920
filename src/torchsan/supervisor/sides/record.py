"""Record one side: run the command, show its progress, and seal what its processes wrote."""

import contextlib
import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from torchsan.config.errors import UsageError
from torchsan.config.settings import script_in
from torchsan.config.sides import SideSettings
from torchsan.diff.compare import Side, overview
from torchsan.findings import Verdict
from torchsan.recordings import Manifest, Order, Summary
from torchsan.recordings.reading import Recording
from torchsan.recordings.recording import SUMMARY
from torchsan.runlog.marks import marked
from torchsan.runlog.secrets import command_without_secrets
from torchsan.stored.files import Unreadable
from torchsan.stored.typed_json import read_record
from torchsan.supervisor.reruns import Reruns
from torchsan.supervisor.sides.spec import NoGpu, spec_under
from torchsan.supervisor.spec import RunSpec

PROGRESS_SECONDS = 10.0
Say = Callable[[str], None]


def record(spec: RunSpec, settings: SideSettings | None, out: str, say: Say) -> Verdict:
    """Record a run into `out`. Without settings, take a real GPU if the machine has one, and else the CPU."""
    try:
        spec_under(spec, chosen := settings or SideSettings(("cuda",)))
    except NoGpu as error:
        if settings or error.__cause__:  # A broken driver is no reason to record the CPU instead.
            return error.verdict("record on a machine with a GPU")
        chosen = SideSettings(("cpu",))
    program, folder = Program(spec, say), empty_folder(out)
    say(f"recording under {chosen}")
    side = program.record(out, chosen, folder, spec.options.steps)
    manifest = side.recording.manifest
    verdict = Verdict(
        problems=list(side.problems()),
        command_status=manifest.status,
        has_failed=manifest.has_failed,
        interrupted_by=manifest.interrupted_by,
        steps=side.steps,
        headline=overview.recorded(side),
    )
    return program.runs.with_side_effects(verdict)


class Program:
    """A command that is recorded once or several times, each time from the same files."""

    def __init__(self, spec: RunSpec, say: Say) -> None:
        self.spec, self.say, self.runs = spec, say, Reruns()
        self._digests: dict[str, str] = {}
        if script := script_in(spec.command):  # By lines, so that other line endings give the same digest.
            self._digests[script.name] = hashlib.sha256(b"\n".join(script.read_bytes().splitlines())).hexdigest()

    def record(self, name: str, settings: SideSettings, folder: str, steps: int | None) -> Side:
        folder, options, command = os.path.realpath(folder), self.spec.options, self.spec.command
        order = Order(list(settings.words), folder, options.max_size)
        spec = replace(self.spec, options=options._replace(steps=steps), recording=order.encode(), outputs=(folder,))
        with _progress(folder, self.say):
            ran = self.runs.run(spec_under(spec, settings))
        manifest = Manifest(
            marked(command, command_without_secrets(command)),
            self._digests,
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
            self.say(f"the command failed under {settings}{hint}")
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
def _progress(folder: str, say: Say) -> Iterator[None]:
    """Show progress in ever rarer lines. They are whole lines, because the script writes to the same terminal."""
    is_over, started = threading.Event(), time.monotonic()

    def show() -> None:
        while not is_over.wait(max(PROGRESS_SECONDS, (time.monotonic() - started) / 10)):
            with contextlib.suppress(OSError, Unreadable):
                names = [name for name in os.listdir(folder) if name.endswith(SUMMARY)]
                if summaries := [read_record(Summary, os.path.join(folder, name)) for name in names]:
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

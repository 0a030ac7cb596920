"""Record a program under two settings, repeat a side where that settles a doubt, and compare them."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from torchsan.config.sides import SideSettings
from torchsan.diff.compare import Comparison
from torchsan.findings import Verdict
from torchsan.runlog import RunDirectory
from torchsan.supervisor.run_dirs import automatic_run_directory
from torchsan.supervisor.sides.record import Program, Say, empty_folder
from torchsan.supervisor.sides.spec import spec_under
from torchsan.supervisor.spec import RunSpec


def diff(spec: RunSpec, a: SideSettings, b: SideSettings, out: str | None, say: Say) -> Verdict:
    """Compare the sides, keeping the recordings in `out` or else only the capsules. Raises NoGpu before any run."""
    for settings in a, b:
        spec_under(spec, settings)
    program = Program(spec, say)
    folder = empty_folder(out) if out else automatic_run_directory(spec.options.runs_dir).path
    try:
        return program.runs.with_side_effects(_compare(program, {"a": a, "b": b}, folder))
    finally:
        if not out:
            _keep_only_capsules(folder)


def _compare(program: Program, settings: dict[str, SideSettings], folder: str) -> Verdict:
    recorded, steps = [], program.spec.options.steps
    for name in settings:
        program.say(f"running side {name} ({settings[name]})")
        side = program.record(name, settings[name], empty_folder(os.path.join(folder, name)), steps)
        recorded.append(side)
        if interrupted_by := side.recording.manifest.interrupted_by:
            break
    if len(recorded) == 1:
        return Verdict(interrupted_by=interrupted_by, steps=recorded[0].steps)
    comparison = Comparison(*recorded)
    while not interrupted_by and (wanted := comparison.wanted_repeat()):
        side, count = wanted
        program.say(f"running side {side} again up to step {count - 1}, to see whether it repeats itself")
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            repeat = program.record(side.name, settings[side.name], scratch, min(count, steps or count))
            if not (interrupted_by := repeat.recording.manifest.interrupted_by):
                comparison.add_repeat(side, repeat)
    verdict = comparison.verdict()
    verdict.interrupted_by = interrupted_by
    return verdict


def _keep_only_capsules(folder: str) -> None:
    """Remove the recordings, and the parts of a run directory, which the folder got only to have a place."""
    run = RunDirectory(folder)
    for file in Path(run.manifest), *Path(folder).glob("[ab]/*.json*"):
        with contextlib.suppress(OSError):
            file.unlink()
    for part in run.events, run.ranks, run.files:
        shutil.rmtree(part, ignore_errors=True)
    for part in os.path.join(folder, "a"), os.path.join(folder, "b"), folder:
        with contextlib.suppress(OSError):
            os.rmdir(part)

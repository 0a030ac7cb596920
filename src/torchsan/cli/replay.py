"""Run the op in a capsule under some settings. Nothing in the capsule is executed."""

import argparse
import os
import sys
import tempfile
from typing import TYPE_CHECKING

from torchsan.cli import sides
from torchsan.cli.outputs import add_output_arguments, deliver, prepare_outputs
from torchsan.cli.usage import UsageError

if TYPE_CHECKING:
    from torchsan.config.sides import Settings
    from torchsan.findings import Verdict
    from torchsan.recordings import Capsule

# Isolated from the working directory, which may be the capsule.
REPLAYER = [sys.executable, "-P", "-c", "from torchsan.diff.replay import main; main()"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sides.add_setting_argument(parser, "--with", "a setting (default: the capsule's, without env. and python=)")
    parser.add_argument("--preload", metavar="FILE.py", help="run this file of yours first, to register kernels")
    add_output_arguments(parser)
    parser.add_argument("capsule", metavar="CAPSULE", help="the capsule's directory")


def execute(options: argparse.Namespace) -> int:
    from torchsan.findings import Verdict
    from torchsan.recordings import Capsule, Unreadable

    prepare_outputs(options)
    if options.preload and not os.path.isfile(options.preload):
        raise UsageError(f"cannot read {options.preload}: there is no such file")
    try:
        capsule = Capsule.read(options.capsule)
        settings = sides.settings_from(options.settings or capsule.settings)
        verdict = _replay(options.capsule, capsule, settings, options.preload or "")
    except Unreadable as error:
        raise UsageError(error) from error
    except sides.NoGpu as error:
        verdict = Verdict(problems=[sides.no_gpu_problem(error, "replay on a machine with a GPU, or add --with cpu")])
    return deliver(verdict, options)


def _replay(folder: str, capsule: "Capsule", settings: "Settings", preload: str) -> "Verdict":
    from torchsan.config import ProbeOptions
    from torchsan.diff.compare.replays import add_outcome
    from torchsan.recordings import Order, Replayed
    from torchsan.recordings.files import read_record
    from torchsan.supervisor import automatic_run_directory

    sides.gpus_for(settings)
    sides.say(f"replaying aten::{capsule.op}, from torch {capsule.torch}, under {settings}")
    run = automatic_run_directory()
    probe = ProbeOptions(run.path, recording=Order(list(settings.words)).encode(), node=run.node)
    with tempfile.TemporaryDirectory() as scratch:
        command = [*REPLAYER, folder, os.path.join(scratch, "answer"), preload, *settings.words]
        verdict = sides.run_under(settings, command, probe, scratch)
        verdict.files, verdict.coverage, verdict.run_dir = [], None, None
        if not (verdict.has_failed or verdict.problems or verdict.interrupted_by):
            replayed = read_record(Replayed, scratch, "answer")
            if replayed.refusal:
                raise UsageError(replayed.refusal)
            add_outcome(verdict, folder, capsule, settings, replayed)
    return verdict

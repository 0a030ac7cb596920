"""Check that a program learns on N GPUs what it learns on one."""

import argparse

from torchsan.cli.outputs import OUTPUT_FLAGS, deliver, options_from
from torchsan.cli.restore import restore_killed_here
from torchsan.cli.script import add_command_argument, command_from
from torchsan.cli.usage import say
from torchsan.config.errors import UsageError
from torchsan.config.flags import add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "In the command, {gpus} stands for the number of GPUs: -- torchrun --nproc-per-node={gpus} train.py"
    parser.add_argument("--gpus", type=int, metavar="N", default=2, help="compare N virtual GPUs with one (default: 2)")
    add_flags(parser.add_argument, "steps", "batches", "disable", "allow_uploads", *OUTPUT_FLAGS)
    add_command_argument(parser)


def execute(arguments: argparse.Namespace) -> int:
    from dataclasses import replace

    from torchsan.config.settings import settings_for
    from torchsan.supervisor import RunSpec
    from torchsan.supervisor.scale import Scale
    from torchsan.supervisor.traced import NOT_FOR_TRACES, traced_runs

    if arguments.gpus < 2:
        raise UsageError("`scale` compares N GPUs with one, so --gpus must be at least 2")
    command = command_from(arguments.command, "scale")
    options = options_from(arguments, settings_for(command).without(*NOT_FOR_TRACES))
    restore_killed_here()
    with traced_runs(say) as runs:
        verdict = Scale(RunSpec(command, options), runs).verdict()
    return deliver(replace(runs.with_side_effects(verdict), remarks=verdict.remarks, run_dir=None), options)

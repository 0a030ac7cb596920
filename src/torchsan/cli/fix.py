"""Patch what `run` finds, and prove each edit by running again."""

import argparse
import os
import sys
from pathlib import Path

from torchsan.cli.outputs import OUTPUT_FLAGS, deliver, options_from
from torchsan.cli.restore import restore_killed_here
from torchsan.cli.script import add_command_argument, command_from
from torchsan.cli.usage import say
from torchsan.config.flags import add_flags

FLAGS = ("gpus", "gpu_memory", "keep_going", "steps", "batches", "disable", "run_dir")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--write", action="store_true", help="change the files, besides printing the patch")
    add_flags(parser.add_argument, *FLAGS, *OUTPUT_FLAGS)
    add_command_argument(parser, "[--write]")


def execute(arguments: argparse.Namespace) -> int:
    import tempfile

    from torchsan.config.settings import project_root, settings_for
    from torchsan.supervisor import BrokenDriver, RunSpec
    from torchsan.supervisor.fix.search import Search

    command = command_from(arguments.command, "fix")
    options = options_from(arguments, settings_for(command).without("watch_only", "keep_files", "allow_uploads"))
    spec = RunSpec(command, options)
    try:
        say(f"running on {spec.gpus}")
    except BrokenDriver as error:
        return deliver(error.verdict(), options)
    restore_killed_here()
    with tempfile.TemporaryDirectory(prefix="torchsan-") as scratch:
        search = Search(spec, Path(scratch), say)
        search.go()
        patch, here = search.proved.patch, project_root(Path.cwd())
        root = Path(os.path.commonpath([here, *patch.after]))
        sys.stdout.buffer.write(patch.as_diff(root))
        sys.stdout.buffer.flush()
        is_written = arguments.write and search.interrupted_by is None
        if is_written:
            patch.write()
        verdict = search.as_run_reports(search.proved if is_written else search.first)
    status = deliver(verdict, options)
    if patch.after and is_written:
        say(f"wrote {', '.join(map(os.path.relpath, patch.after))}")
    elif patch.after:
        say(f"no file is changed; add --write, or give the patch to `git apply`{f' in {root}' * (root != Path.cwd())}")
    return status

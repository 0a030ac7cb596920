"""The command line. Each command imports what it needs when it runs, so `--help` answers at once."""

import argparse
import os
import sys
from collections.abc import Sequence

from torchsan.cli import compare, demo, diff, doctor, explain, fix, record, replay, report, restore, resume, run, scale
from torchsan.cli.usage import forgive_stderr, say_error
from torchsan.config.errors import UsageError
from torchsan.stored.files import Unreadable


def parser() -> argparse.ArgumentParser:
    program = argparse.ArgumentParser(
        prog="torchsan",
        description="Run an unmodified PyTorch GPU script on virtual GPUs, and name the line behind a fault.",
        allow_abbrev=False,
    )
    commands = program.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in run, fix, scale, resume, diff, record, compare, replay, demo, explain, report, restore, doctor:
        summary = module.__doc__ or ""
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(execute=module.execute)
    return program


def main(arguments: Sequence[str] | None = None) -> int:
    forgive_stderr()
    parsed = parser().parse_args(arguments)
    try:
        status: int = parsed.execute(parsed)
        if sys.stdout is not None:
            sys.stdout.flush()
    except (UsageError, Unreadable) as error:
        say_error(error)
        return 2
    except MemoryError:
        say_error("there is not enough memory for this report")
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `torchsan explain | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return status

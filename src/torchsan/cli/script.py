"""The script or command that stands at the end of torchsan's own command line."""

import argparse
import shutil
import sys

from torchsan.config.errors import UsageError


def add_command_argument(parser: argparse.ArgumentParser, *usage: str) -> None:
    start = " ".join(["%(prog)s", *usage, "[OPTIONS]"])
    parser.usage = f"{start} SCRIPT.py [ARGS...]\n       {start} -- COMMAND..."
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def command_from(words: list[str], name: str) -> tuple[str, ...]:
    if words in ([], ["--"]):
        raise UsageError(f"give a script, as in `torchsan {name} train.py`, or a command after `--`")
    if words[0] == "--":
        return tuple(words[1:])
    script = words[0]
    if script.endswith(".ipynb"):
        raise UsageError(
            f"{script} is a notebook: put `%load_ext torchsan` in it, and `%%torchsan` at the top of a cell; "
            "or make a script of it with `jupyter nbconvert --to script`"
        )
    try:
        with open(script, "rb"):
            return sys.executable, *words
    except OSError as error:
        hint = f"; to run a command, write `torchsan {name} -- {script} ...`" if shutil.which(script) else ""
        raise UsageError(f"cannot read the script {script!r}: {error.strerror}{hint}") from error

"""The options and the ending that `run` and `report` share."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from torchsan.cli.usage import UsageError

if TYPE_CHECKING:
    from torchsan.findings import Verdict


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fail-on",
        choices=["warning", "error", "never"],
        default="warning",
        help="the least severity that gives exit status 1 (default: warning)",
    )
    parser.add_argument("--json", metavar="FILE", type=_writable, help="write the report as JSON too")


def deliver(verdict: "Verdict", options: argparse.Namespace) -> int:
    from torchsan.findings import Severity
    from torchsan.report.as_json import as_json
    from torchsan.report.terminal import print_verdict

    print_verdict(verdict)
    if options.json:
        try:
            options.json.write_text(as_json(verdict), encoding="utf-8")
        except OSError as error:
            redo = f"; `torchsan report --json FILE {verdict.run_dir}` writes it again" if verdict.run_dir else ""
            raise UsageError(f"cannot write {options.json}: {error.strerror}{redo}") from error
    return verdict.exit_status(None if options.fail_on == "never" else Severity(options.fail_on))


def _writable(text: str) -> Path:
    """Checked before the run, so that hours of it do not end in a typing error."""
    path = Path(text)
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is a directory")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the directory {path.parent} does not exist")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"no permission to write {text}")
    return path

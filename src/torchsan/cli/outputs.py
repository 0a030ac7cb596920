"""The options and the ending that all commands with a verdict share."""

import argparse
import contextlib
import importlib
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from torchsan.cli.usage import UsageError
from torchsan.config import values

if TYPE_CHECKING:
    from torchsan.config.settings import Settings
    from torchsan.findings import Verdict

FORMATS = {"json": "JSON", "sarif": "SARIF 2.1.0, for code scanning", "html": "one HTML page"}


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fail-on", choices=values.FAIL_ON, help="the least severity that gives exit status 1 (default: warning)"
    )
    add_report_arguments(parser)
    parser.set_defaults(ignore=None)


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    for name, form in FORMATS.items():
        parser.add_argument(f"--{name}", metavar="FILE", type=Path, help=f"also write the report as {form}")


def prepare_outputs(options: argparse.Namespace, *folders: Path) -> "Settings":
    """Fill in the project's settings. Called before the work, so that hours of it do not end in a typing error."""
    from torchsan.config.settings import BadSettings, find_settings

    try:
        settings = find_settings(Path(), *folders)
    except BadSettings as error:
        raise UsageError(error) from error
    fill_in(options, settings, "fail_on", "ignore", *FORMATS)
    paths = list(_reports(options).values())
    for path in paths:
        if trouble := "two reports would go there" if paths.count(path) > 1 else _why_not_writable(path):
            raise UsageError(f"cannot write a report to {path}: {trouble}")
    return settings


def fill_in(options: argparse.Namespace, settings: "Settings", *names: str) -> None:
    """An option on the command line wins."""
    vars(options).update({name: getattr(settings, name) for name in names if getattr(options, name) is None})


def deliver(verdict: "Verdict", options: argparse.Namespace) -> int:
    from dataclasses import replace

    from torchsan.config.settings import project_root
    from torchsan.events.secrets import record_without_secrets
    from torchsan.findings import Severity
    from torchsan.findings.suppression import suppress
    from torchsan.report.terminal import print_verdict
    from torchsan.report.text import working_directory

    verdict = suppress(verdict, options.ignore or ())
    verdict = record_without_secrets(verdict, shlex.split(verdict.command or ""))  # An earlier release masked less.
    verdict = replace(verdict, root=verdict.root or str(project_root(Path(working_directory()))))
    failures = []
    for name, path in _reports(options).items():
        render = getattr(importlib.import_module(f"torchsan.report.as_{name}"), f"as_{name}")
        try:
            path.write_text(render(verdict), encoding="utf-8")
        except OSError as error:
            redo = f"; `torchsan report --{name} FILE {verdict.run_dir}` writes it again" if verdict.run_dir else ""
            failures.append(f"cannot write {path}: {error.strerror}{redo}")
    with contextlib.suppress(OSError):  # The status still counts where stderr goes to a full disk.
        print_verdict(verdict)
    if failures:
        raise UsageError("\n".join(failures))
    return verdict.exit_status(None if options.fail_on == "never" else Severity(options.fail_on or "warning"))


def _reports(options: argparse.Namespace) -> dict[str, Path]:
    return {name: path for name in FORMATS if (path := getattr(options, name))}


def _why_not_writable(path: Path) -> str | None:
    if path.suffix in (".py", ".ipynb"):
        return "that is a program; was the report's own name left out?"
    if os.path.isdir(path):
        return "it is a directory"
    if not os.path.isdir(path.parent):
        return f"the directory {path.parent} does not exist"
    return None if os.access(path if os.path.exists(path) else path.parent, os.W_OK) else "no permission"

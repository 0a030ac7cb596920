"""The options and the ending that all commands with a verdict share."""

import argparse
import importlib
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from torchsan.config.errors import UsageError
from torchsan.config.flags import given_flags
from torchsan.config.user_options import Options

if TYPE_CHECKING:
    from torchsan.findings import Verdict

REPORTS = ("json", "sarif", "html")
OUTPUT_FLAGS = ("fail_on", *REPORTS)


def options_from(arguments: argparse.Namespace, settings: Options | None = None) -> Options:
    """Put the flags over the settings, and check the reports' paths before hours of work can end in a typing error."""
    from torchsan.config.settings import find_settings

    options = (settings or find_settings(Path())).overridden(**given_flags(arguments))
    paths = list(_reports(options).values())
    for path in paths:
        if trouble := "two reports would go there" if paths.count(path) > 1 else _why_not_writable(path):
            raise UsageError(f"cannot write a report to {path}: {trouble}")
    return options


def deliver(verdict: "Verdict", options: Options) -> int:
    """Write the reports, print the verdict, and return the exit status."""
    from dataclasses import replace

    from torchsan.config.settings import project_root
    from torchsan.findings import Severity
    from torchsan.findings.suppression import suppress
    from torchsan.report.terminal import print_verdict
    from torchsan.report.text import working_directory
    from torchsan.runlog.secrets import record_without_secrets

    verdict = suppress(verdict, options.ignore)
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
    print_verdict(verdict)
    if failures:
        raise UsageError("\n".join(failures))
    return verdict.exit_status(None if options.fail_on == "never" else Severity(options.fail_on))


def _reports(options: Options) -> dict[str, Path]:
    return {name: path for name in REPORTS if (path := getattr(options, name))}


def _why_not_writable(path: Path) -> str | None:
    if path.suffix in (".py", ".ipynb"):
        return "that is a program; was the report's own name left out?"
    if os.path.isdir(path):
        return "it is a directory"
    if not os.path.isdir(path.parent):
        return f"the directory {path.parent} does not exist"
    return None if os.access(path if os.path.exists(path) else path.parent, os.W_OK) else "no permission"

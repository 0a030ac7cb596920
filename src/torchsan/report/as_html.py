"""The report as one page, with no script and nothing to fetch. The layout is in `templates/`."""

import functools
import re

import jinja2
from markupsafe import Markup

from torchsan.findings import Label, Verdict, ranges
from torchsan.findings.edit import hunks
from torchsan.report import forecast, plot, wording
from torchsan.report.device_path import path_of
from torchsan.report.files import describe_files
from torchsan.report.paths import in_repository
from torchsan.report.printable import printable
from torchsan.report.text import version
from torchsan.stored.sizes import in_units

MOST_FILES = 200
CODE = re.compile(r"`([^`]+)`")


def as_html(verdict: Verdict) -> str:
    return _template().render(verdict=verdict, path_in_report=lambda file: in_repository(file, verdict.root) or file)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("torchsan.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters.update(
        prose=_prose, ranges=ranges, path=_path, by_line=_by_line, hunks=hunks, in_units=in_units
    )
    environment.globals.update(wording=wording, plot=plot, describe_files=_files, path_of=path_of, version=version())
    environment.globals.update(memory=forecast)
    return environment.get_template("report.html")


@jinja2.pass_context
def _path(context: jinja2.runtime.Context, file: str) -> str:
    return in_repository(file, context["verdict"].root) or file


def _files(verdict: Verdict) -> list[tuple[str, list[str]]]:
    return list(describe_files(verdict.files, lambda file: in_repository(file, verdict.root) or file, MOST_FILES))


def _prose(text: str) -> Markup:
    """Escape a text, and mark up what stands in backticks as code."""
    parts = CODE.split(printable(text))
    return Markup().join(Markup("<code>{}</code>").format(part) if at % 2 else part for at, part in enumerate(parts))


def _by_line(labels: list[Label]) -> dict[str, list[Label]]:
    """Group labels by file, the cause's first, and sort each file's by line."""
    files = dict.fromkeys(label.file for label in labels)
    return {file: sorted((mark for mark in labels if mark.file == file), key=lambda mark: mark.line) for file in files}

"""The report as one page, with no script and nothing to fetch. The layout is in `templates/`."""

import re
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from torchsan.findings import Finding, Label, Verdict, ranges
from torchsan.report import plot, wording
from torchsan.report.paths import in_repository
from torchsan.report.printable import printable
from torchsan.report.text import version

DEVICE = re.compile(r"\bcuda:\d+|\bcpu\b")
CODE = re.compile(r"`([^`]+)`")


class Stop(NamedTuple):
    """A line on a tensor's path, with the devices that are named there, in order."""

    label: Label
    devices: list[str]


def as_html(verdict: Verdict) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("torchsan.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters.update(
        prose=_prose, ranges=ranges, path=lambda file: in_repository(file, verdict.root) or file, by_line=_by_line
    )
    environment.globals.update(wording=wording, plot=plot, stops=_stops, version=version())
    return environment.get_template("report.html").render(verdict=verdict)


def _prose(text: str) -> Markup:
    """What stands in backticks is code."""
    parts = CODE.split(printable(text))
    return Markup().join(Markup("<code>{}</code>").format(part) if at % 2 else part for at, part in enumerate(parts))


def _by_line(labels: list[Label]) -> dict[str, list[Label]]:
    """The cause's file first, and each file's labels from top to bottom."""
    files = dict.fromkeys(label.file for label in labels)
    return {file: sorted((mark for mark in labels if mark.file == file), key=lambda mark: mark.line) for file in files}


def _stops(finding: Finding) -> list[Stop]:
    """Empty unless the finding follows a tensor from line to line, across devices."""
    stops = [Stop(mark, list(dict.fromkeys(DEVICE.findall(mark.text)))) for mark in wording.marked_labels(finding)]
    return stops if len(stops) > 1 and len({device for stop in stops for device in stop.devices}) > 1 else []

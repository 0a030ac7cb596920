"""Changes to source files that mend a finding, and how to apply them."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Edit:
    """Replaces a span of a file. Lines and columns count from 1, columns in code points, and the end is exclusive."""

    file: str
    line: int
    column: int
    end_line: int
    end_column: int
    replacement: str
    source: str = ""
    """The lines from `line` to `end_line` as they were, so that a report outlives changes to the file."""

    def __post_init__(self) -> None:
        if min(self.line, self.column, self.end_column) < 1 or self.end_line < self.line:
            raise ValueError("an edit's span must lie in its file")


class Hunk(NamedTuple):
    """Whole lines, before and after their edits."""

    file: str
    line: int
    before: list[str]
    after: list[str]


def apply_edits(text: str, edits: Iterable[Edit], first_line: int = 1) -> str:
    """Return a file's text with its edits made and its line endings kept. The edits must not overlap."""
    lines = io.StringIO(text, newline="").readlines()  # `splitlines` would also break at a form feed.
    for edit in sorted(edits, key=lambda edit: (edit.line, edit.column), reverse=True):
        start = sum(map(len, lines[: edit.line - first_line])) + edit.column - 1
        end = sum(map(len, lines[: edit.end_line - first_line])) + edit.end_column - 1
        ending = lines[0].removeprefix(lines[0].rstrip("\r\n")) if lines else ""
        text = text[:start] + edit.replacement.replace("\n", ending or "\n") + text[end:]
    return text


def hunks(edits: Iterable[Edit]) -> Iterator[Hunk]:
    """Group the edits of the same lines, for a report to show."""
    groups: dict[tuple[str, int, str], list[Edit]] = {}
    for edit in edits:
        groups.setdefault((edit.file, edit.line, edit.source), []).append(edit)
    for (file, line, source), group in groups.items():
        yield Hunk(file, line, source.split("\n"), apply_edits(source, group, line).split("\n"))


def migrate_edit(record: dict[str, Any]) -> dict[str, Any]:
    """Turn a stored finding's `edit`, which was one whole line in the file of its cause, into `edits`."""
    record = dict(record)
    if old := record.pop("edit", None):
        line, before = old["line"], old["before"]
        span = {"line": line, "column": 1, "end_line": line, "end_column": len(before) + 1}
        record["edits"] = [{"file": record["cause"]["file"], **span, "replacement": old["after"], "source": before}]
    return record

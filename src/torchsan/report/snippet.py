"""Source lines with their spans marked, in the manner of rustc."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.cells import cell_len
from rich.text import Text

from torchsan.findings import Edit, Label
from torchsan.findings.edit import hunks
from torchsan.report.printable import printable
from torchsan.report.text import short_path, styled

FRAME = "bold blue"


class Snippet:
    """Draws labels and edits in one margin. The first label is the main one."""

    def __init__(self, labels: Sequence[Label], style: str) -> None:
        self._labels = list(dict.fromkeys(labels))
        self._style = style
        self._margin = " " * max((len(str(label.line)) for label in labels), default=1)

    def source(self) -> Iterator[Text]:
        for position, file in enumerate(dict.fromkeys(label.file for label in self._labels)):
            labels = [label for label in self._labels if label.file == file]
            place = f"{short_path(file)}:{labels[0].line}:{labels[0].start + 1}"
            yield styled((f"{self._margin}{'::: ' if position else '--> '}", FRAME), place)
            yield self.gap()
            yield from self._lines(labels)
            yield self.gap()

    def gap(self) -> Text:
        return styled((f"{self._margin} |", FRAME))

    def remark(self, kind: str, text: str) -> Text:
        return styled((f"{self._margin} = ", FRAME), (f"{kind}: ", "bold"), text)

    def edits(self, edits: Sequence[Edit]) -> Iterator[Text]:
        file = self._labels[0].file if self._labels else None
        for hunk in hunks(edits):
            if hunk.file != file:
                yield styled((f"{self._margin}::: ", FRAME), short_path(file := hunk.file))
            yield self.gap()
            for sign, style, lines in ("-", "red", hunk.before), ("+", "green", hunk.after):
                for number, line in enumerate(lines, hunk.line):
                    yield styled((f"{number:>{len(self._margin)}} ", FRAME), (f"{sign} {line}", style))
        if edits:
            yield self.gap()

    def _lines(self, labels: Sequence[Label]) -> Iterator[Text]:
        previous = None
        for line, on_line in groupby(sorted(labels, key=lambda label: label.line), key=lambda label: label.line):
            marks = list(on_line)
            if previous is not None and line > previous + 1:
                yield styled(("...", FRAME))
            previous = line
            yield styled((f"{line:>{len(self._margin)}} | ", FRAME), marks[0].source)
            yield from map(self._mark, marks)

    def _mark(self, label: Label) -> Text:
        indent = cell_len(printable(label.source[: label.start]))
        width = max(cell_len(printable(label.source[label.start : label.end])), 1)
        sign, style = ("^", self._style) if label is self._labels[0] else ("-", FRAME)
        return styled((f"{self._margin} | ", FRAME), " " * indent, (f"{sign * width} {label.text}".rstrip(), style))

"""What became of the files that a rehearsal changed, in words."""

from collections.abc import Callable, Iterator, Sequence

from torchsan.findings import FileChange, FileState

NAMES_IN_A_LINE = 3
HEADINGS = {
    FileState.IN_PLACE: "these changes are left in place:",
    FileState.CHANGED_BY_OTHERS: "another process has written these since, so they stay as it left them:",
    FileState.NOT_UNDONE: "these changes could not be undone:",
}
Shorten = Callable[[str], str]


def describe_files(changes: Sequence[FileChange], shorten: Shorten, most: int) -> Iterator[tuple[str, list[str]]]:
    """Yield headings, each with its lines. A file whose original lies elsewhere is never left out."""
    by_state = {state: [change for change in changes if change.state == state] for state in FileState}
    if undone := by_state[FileState.UNDONE]:
        folders = dict.fromkeys(change.written.removesuffix(change.path) for change in undone if change.written)
        where = f"; what the rehearsal wrote is in {' and '.join(map(shorten, folders))}" if folders else ""
        details = [
            f"{shorten(change.path)} is as another process wrote it meanwhile; before that it was {change.original}"
            for change in undone
            if change.original
        ]
        details += [f"{shorten(c.path)}: the rehearsal's version is dropped ({c.reason})" for c in undone if c.reason]
        yield f"undid the changes to {_names(undone, shorten)}{where}", details[:most]
    if prepared := by_state[FileState.PREPARED]:
        yield f"left what was new before the first batch or model call: {_names(prepared, shorten)}", []
    for state, heading in HEADINGS.items():
        if group := by_state[state]:
            kept, others = [one for one in group if one.original], [one for one in group if not one.original]
            rest = [f"and {len(others) - most} more, listed by --json"] * (len(others) > most)
            yield heading, [*(file_line(change, shorten) for change in (*kept, *others[:most])), *rest]


def file_line(change: FileChange, shorten: Shorten) -> str:
    remarks = "; ".join(filter(None, [change.reason, change.original and f"original kept at {change.original}"]))
    return f"{change.verb} {shorten(change.path)}" + (f"  ({remarks})" if remarks else "")


def _names(changes: Sequence[FileChange], shorten: Shorten) -> str:
    """Name a few of the files, those in the working directory first."""
    names = sorted((shorten(change.path) for change in changes), key=lambda name: (name.count("/"), name))
    more = len(names) - NAMES_IN_A_LINE
    return ", ".join(names[:NAMES_IN_A_LINE]) + (f" and {more} more" if more > 0 else "")

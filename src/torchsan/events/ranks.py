"""A rank's own log: what it asks of the others, in order. Far busier than the event log, so records are arrays."""

import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchsan.events.layout import RunDirectory
from torchsan.events.writer import Segments

CHUNK_BYTES = 16 << 10
"""Read at a time, so that a thousand logs can be followed side by side."""


class Joined(NamedTuple):
    job: str
    """Shared by the ranks of one `init_process_group`. An elastic restart has a new one."""
    rank: int
    world: int
    may_restart: bool


class StackDefined(NamedTuple):
    id: int
    frames: list[list[Any]]
    """Outermost first, each as file, line, source, start and end."""


class GroupDefined(NamedTuple):
    id: int
    name: str
    members: list[int] | None
    """None for all ranks."""


class Issued(NamedTuple):
    """A collective, send or recv, logged before it is entered."""

    group: int
    operation: str
    terms: str
    """What must be equal on all ranks: sizes, dtypes, root and reduction."""
    stack: int
    is_blocking: bool = True
    role: str = ""
    """Whose it is, if not the user's own call: see docs/formats.md."""
    step: int = 0
    progress: list[int] | None = None
    """The position in the DataLoader's epoch, then the counters of the enclosing loops."""
    path: list[list[Any]] | None = None
    """The landmarks since the last call, each as a kind and a stack."""
    key: str = ""
    """The string that an enclosing loop is at, such as a dict's key."""
    peer: list[int] | None = None
    """For send and recv: the other rank, and the tag."""


class Waited(NamedTuple):
    call: int
    """The number of an earlier `Issued` in this log, from 0."""


class Left(NamedTuple):
    has_failed: bool
    stack: int
    path: list[list[Any]] | None = None
    is_exit: bool = True
    """The process ended, as against `destroy_process_group`."""


class Stepped(NamedTuple):
    """Fingerprints after an optimizer step, for parameters that a group keeps equal."""

    group: int
    model: str
    step: int
    syncs: int
    """How many backward passes have synchronised these gradients."""
    rates: list[float]
    weights: list[str]
    gradients: list[str]
    stacks: dict[str, int]
    """Suspects: "step", "backward", "forward", "rate", and "w3" or "g3" for edits to parameter 3 or its gradient."""


class ModelDefined(NamedTuple):
    model: str
    names: list[str]
    unsynchronised: dict[str, list[Any]]
    """For parameters that DDP does not know: why, and a stack."""
    stack: int
    is_ddp: bool


class Fed(NamedTuple):
    """A fingerprint of a training batch."""

    group: int
    model: str
    digest: str
    stack: int


class ChoseToDiffer(NamedTuple):
    """The script averages weights itself, or decides how gradients are shared, as in local SGD."""


Record = Joined | StackDefined | GroupDefined | Issued | Waited | Left | Stepped | ModelDefined | Fed | ChoseToDiffer
RECORDS: dict[str, Any] = {
    "joined": Joined,
    "stack": StackDefined,
    "group": GroupDefined,
    "issued": Issued,
    "waited": Waited,
    "left": Left,
    "stepped": Stepped,
    "model": ModelDefined,
    "fed": Fed,
    "chose-to-differ": ChoseToDiffer,
}
_NAMES = {kind: name for name, kind in RECORDS.items()}


class RankWriter:
    def __init__(self, run: RunDirectory) -> None:
        self._segments = Segments(run.ranks)

    def write(self, record: Record) -> None:
        self._segments.append([_NAMES[type(record)], *record])


class RankReader:
    """One rank's log, a chunk at a time."""

    def __init__(self, folder: str, name: str) -> None:
        self._stem = os.path.join(folder, name)
        self._segment = self._offset = 0

    def read_more(self) -> list[Record]:
        # A writer leaves a segment for good, so one that has a successor is complete.
        has_successor = os.path.exists(self._path(self._segment + 1))
        with open(self._path(self._segment), "rb") as file:
            file.seek(self._offset)
            lines = [line for line in file.readlines(CHUNK_BYTES) if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        if not lines and has_successor:
            self._segment, self._offset = self._segment + 1, 0
            return self.read_more()
        rows = json.loads(b"[" + b",".join(lines) + b"]")
        return [RECORDS[row[0]](*row[1:]) for row in rows if row[0] in RECORDS]

    def _path(self, segment: int) -> str:
        return f"{self._stem}.{segment:04}.jsonl"


def rank_logs(run: RunDirectory) -> Iterator[tuple[str, str]]:
    """The folder and the name of each."""
    if os.path.isdir(run.ranks):
        for entry in os.scandir(run.ranks):
            if entry.name.endswith(".0000.jsonl") and entry.is_file(follow_symlinks=False):
                yield run.ranks, entry.name.partition(".")[0]

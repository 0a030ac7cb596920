"""The run directory: the only channel between watched processes and the supervisor. See docs/formats.md."""

from torchsan.runlog.kinds import Event, Kind, of_kind
from torchsan.runlog.layout import RunDirectory
from torchsan.runlog.reader import EventReader
from torchsan.runlog.writer import EventWriter

__all__ = ["Event", "EventReader", "EventWriter", "Kind", "RunDirectory", "of_kind"]

"""The run directory: the only channel between watched processes and the supervisor. See docs/formats.md."""

from torchsan.events.kinds import Event, Kind, of_kind
from torchsan.events.layout import RunDirectory
from torchsan.events.reader import EventReader
from torchsan.events.writer import EventWriter

__all__ = ["Event", "EventReader", "EventWriter", "Kind", "RunDirectory", "of_kind"]

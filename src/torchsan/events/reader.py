"""Read the logs of all processes, while they grow or afterwards."""

import json
import os
from collections.abc import Iterator

from torchsan.events.files import UnreadableRun, names_in, open_stored
from torchsan.events.kinds import Event
from torchsan.events.layout import MOST_SEGMENT_BYTES, RunDirectory

MOST_BYTES = 256 << 20


class EventReader:
    def __init__(self, run: RunDirectory) -> None:
        self.damaged: set[str] = set()
        """Files with a line that is complete, and yet no record. A crash tears only the last line."""
        self._folder = run.events
        self._offsets: dict[str, int] = {}

    def read_new(self) -> list[Event]:
        """The complete records that were appended since the last call, oldest first."""
        paths = [os.path.join(self._folder, name) for name in names_in(self._folder) if name.endswith(".jsonl")]
        if sum(os.lstat(path).st_size for path in paths) > MOST_BYTES:
            raise UnreadableRun(f"{self._folder} is larger than the limit of {MOST_BYTES:,} bytes")
        return sorted((event for path in paths for event in self._tail(path)), key=lambda event: event.time)

    def _tail(self, path: str) -> Iterator[Event]:
        offset = self._offsets.get(path, 0)
        with open_stored(path, MOST_SEGMENT_BYTES) as file:
            file.seek(offset)
            process = os.path.basename(path).partition(".")[0]
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offsets[path] = offset = offset + len(line)
                try:
                    record = json.loads(line)
                    yield Event(process, float(record["time"]), str(record["kind"]), dict(record["data"]))
                except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
                    self.damaged.add(path)
                    return

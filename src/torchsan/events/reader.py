"""Read the logs of all processes, while they grow or afterwards."""

import json
import os
from collections.abc import Iterator

from torchsan.events.kinds import Event
from torchsan.events.layout import RunDirectory


class EventReader:
    def __init__(self, run: RunDirectory) -> None:
        self._folder = run.events
        self._offsets: dict[str, int] = {}

    def read_new(self) -> list[Event]:
        """The complete records that were appended since the last call, oldest first."""
        try:
            entries = sorted(os.scandir(self._folder), key=lambda entry: entry.name)
        except FileNotFoundError:
            return []
        segments = (
            entry for entry in entries if entry.name.endswith(".jsonl") and entry.is_file(follow_symlinks=False)
        )
        return sorted((event for entry in segments for event in self._tail(entry)), key=lambda event: event.time)

    def _tail(self, segment: os.DirEntry[str]) -> Iterator[Event]:
        offset = self._offsets.get(segment.name, 0)
        if segment.stat().st_size <= offset:
            return
        with open(segment.path, "rb") as file:
            file.seek(offset)
            complete, newline, _unfinished = file.read().rpartition(b"\n")
        self._offsets[segment.name] = offset + len(complete) + len(newline)
        process = segment.name.partition(".")[0]
        for line in complete.splitlines():
            try:
                record = json.loads(line)
                yield Event(process, float(record["time"]), str(record["kind"]), dict(record["data"]))
            except (ValueError, KeyError, TypeError):
                continue  # Torn by a crash or a full disk.

"""Append to this process's logs."""

import json
import os
import time

from torchsan.events.kinds import Kind
from torchsan.events.layout import RunDirectory

SEGMENT_BYTES = 4 << 20


class Segments:
    """Each record is one unbuffered append, so a crash can tear the last record and no other."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._is_broken = False
        self._begin()

    def _begin(self) -> None:
        self._pid = os.getpid()
        # Process ids are reused, and repeat between machines.
        self.name = f"{self._pid}-{os.urandom(4).hex()}"
        self._segment = self._written = 0

    def append(self, value: object) -> None:
        if os.getpid() != self._pid:
            self._begin()
        if self._is_broken:
            return  # A log that ends early proves nothing. One with a gap could prove what is not so.
        if self._written >= SEGMENT_BYTES:
            self._segment, self._written = self._segment + 1, 0
        record = json.dumps(value).encode() + b"\n"
        self._written += len(record)
        try:
            # Opened anew each time, because scripts close descriptors that they do not own.
            path = os.path.join(self._folder, f"{self.name}.{self._segment:04}.jsonl")
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                if os.write(descriptor, record) < len(record):
                    raise OSError("the disk is full")
            finally:
                os.close(descriptor)
        except OSError as error:
            self._is_broken = True
            os.write(2, f"torchsan: cannot write its log, so the report is incomplete: {error}\n".encode())


class EventWriter:
    def __init__(self, run: RunDirectory) -> None:
        self._segments = Segments(run.events)

    @property
    def process(self) -> str:
        return self._segments.name

    def write(self, kind: Kind, **data: object) -> None:
        self._segments.append({"time": time.time(), "kind": kind, "data": data})

"""Append events to this process's log."""

import json
import os
import time

from torchsan.events.kinds import Kind
from torchsan.events.layout import RunDirectory

SEGMENT_BYTES = 4 << 20


class EventWriter:
    """Each record is one unbuffered append, so a crash can tear the last record and no other."""

    def __init__(self, run: RunDirectory) -> None:
        self._folder = run.events
        self._has_warned = False
        self._begin()

    def _begin(self) -> None:
        self._pid = os.getpid()
        # Process ids are reused, and repeat between machines.
        self._process = f"{self._pid}-{os.urandom(4).hex()}"
        self._written = 0

    def write(self, kind: Kind, **data: object) -> None:
        if os.getpid() != self._pid:
            self._begin()
        record = json.dumps({"time": time.time(), "kind": kind, "data": data}).encode() + b"\n"
        segment = os.path.join(self._folder, f"{self._process}.{self._written // SEGMENT_BYTES:04}.jsonl")
        self._written += len(record)
        try:
            # Opened anew each time, because scripts close descriptors that they do not own.
            descriptor = os.open(segment, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                os.write(descriptor, record)
            finally:
                os.close(descriptor)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                os.write(2, f"torchsan: cannot write the event log, so the report is incomplete: {error}\n".encode())

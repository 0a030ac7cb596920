"""Keep a test's mocks away from torchsan's own log, which is written and read while they are in place."""

import builtins
import contextlib
import io
import json
import os
import pathlib
import time
from collections.abc import Iterator

from torchsan.probe.patches import Patches
from torchsan.runlog import EventWriter, Kind

_OWNERS = builtins, io, json, os, os.path, time, pathlib.Path
_GENUINE = [
    (owner, name, value) for owner in _OWNERS for name, value in vars(owner).items() if callable(value) and name != "_"
]


@contextlib.contextmanager
def unmocked() -> Iterator[None]:
    patches = Patches()
    for owner, name, value in _GENUINE:
        if vars(owner).get(name) is not value:
            patches.add(owner, **{name: value})
    try:
        yield
    finally:
        patches.undo()


class UnmockedWriter(EventWriter):
    def write(self, kind: Kind, **data: object) -> None:
        with unmocked():
            super().write(kind, **data)

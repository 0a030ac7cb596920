"""Read recordings and capsules, and refuse those that are damaged. Only the supervisor's side imports this."""

import hashlib
import math
import os
import re
from collections.abc import Iterator

from torchsan.recordings.capsule import DESCRIPTION, SETTING, Capsule, TensorLayout
from torchsan.recordings.recording import FINGERPRINTS, MANIFEST, MOST_FILE_BYTES, SUMMARY, Manifest, capsule_path
from torchsan.recordings.records import Place, StepPrints, Summary
from torchsan.stored.files import Unreadable, open_stored
from torchsan.stored.typed_json import MOST_RECORD_BYTES, parse_record, read_record

MOST_FILES = 20_000
MOST_ELEMENTS = 1 << 28
MOST_DIMENSIONS = 64
OP = re.compile(r"\w{1,100}\.\w{1,100}", re.ASCII)


class Process:
    """What one process recorded."""

    def __init__(self, folder: str, stem: str, *, has_fingerprints: bool) -> None:
        self._folder, self._stem, self._has_fingerprints = folder, stem, has_fingerprints
        self.summary = read_record(Summary, os.path.join(folder, stem + SUMMARY))

    def place(self, number: int) -> Place:
        if not 0 <= number < len(self.summary.places):
            raise Unreadable(f"{self._folder} is damaged: it names a place that it does not describe")
        return self.summary.places[number]

    def steps(self) -> Iterator[StepPrints]:
        """Read the steps one at a time, so that memory does not grow with the length of the run."""
        if self._has_fingerprints:
            path = os.path.join(self._folder, self._stem + FINGERPRINTS)
            with open_stored(path, MOST_FILE_BYTES) as file:
                while line := file.readline(MOST_RECORD_BYTES + 1):
                    if line.endswith(b"\n") or len(line) > MOST_RECORD_BYTES:  # A killed process may tear its last.
                        yield parse_record(StepPrints, line, path)

    def capsule(self, number: int | None) -> str | None:
        path = capsule_path(self._folder, self._stem, number or 0)
        return path if number is not None and os.path.isdir(path) and not os.path.islink(path) else None


class Recording:
    def __init__(self, folder: str) -> None:
        self.folder = os.path.realpath(folder)
        if not os.path.isdir(folder):
            raise Unreadable(f"{folder} is not a recording: there is no such directory")
        if not os.path.lexists(os.path.join(folder, MANIFEST)):
            raise Unreadable(f"{folder} has no {MANIFEST}: it is not a recording, or `record` did not finish")
        self.manifest = read_record(Manifest, os.path.join(self.folder, MANIFEST), version=Manifest.format)
        files = self.manifest.files
        if len(files) > MOST_FILES:
            raise Unreadable(f"{folder} lists more than {MOST_FILES} files")
        for name, (size, digest) in files.items():
            _verify(self.folder, name, size, digest)
        stems = [name.removesuffix(SUMMARY) for name in files if name.endswith(SUMMARY)]
        processes = (Process(self.folder, stem, has_fingerprints=stem + FINGERPRINTS in files) for stem in stems)
        self.processes = sorted(processes, key=lambda process: (process.summary.rank or 0, process.summary.started))


def read_capsule(folder: str) -> Capsule:
    """Read a capsule's description, and check that it asks only for one op on its own tensors."""
    path = os.path.join(os.path.realpath(folder), DESCRIPTION)
    if not os.path.lexists(path):
        raise Unreadable(f"{folder} is not a capsule: it has no {DESCRIPTION}")
    capsule = read_record(Capsule, path, version=Capsule.format)
    if not OP.fullmatch(capsule.op) or not capsule.rounding > 0:
        raise Unreadable(f"{folder} is damaged: it does not describe a call of an op")
    if not all(map(SETTING.fullmatch, capsule.settings)):
        raise Unreadable(f"{folder} is damaged: it asks for a setting that a capsule may not have")
    if not all(map(_is_sane, capsule.layouts.values())):
        raise Unreadable(f"{folder} describes a tensor that is malformed, or has over {MOST_ELEMENTS} elements")
    for value in capsule.arguments.values():
        if not all(_is_plain(item, capsule) for item in (value if isinstance(value, list) else [value])):
            raise Unreadable(f"{folder} is damaged: an argument is neither a plain value nor one of its tensors")
    capsule.tensor_bytes(folder)
    return capsule


def _verify(folder: str, name: str, size: int, digest: str) -> None:
    if os.path.basename(name) != name:
        raise Unreadable(f"{name!r} is not a file in {folder}")
    with open_stored(os.path.join(folder, name), MOST_FILE_BYTES) as file:
        if (found := os.fstat(file.fileno()).st_size) < size:
            raise Unreadable(f"{folder} is truncated: {name!r} has {found} of its {size} bytes")
        if hashlib.file_digest(file, "sha256").hexdigest() != digest:
            raise Unreadable(f"{folder} is damaged: {name!r} has changed since it was recorded")


def _is_plain(value: object, capsule: Capsule) -> bool:
    match value:
        case {"tensor": str(name)}:
            return name in capsule.layouts
        case {"torch": str(), **rest}:
            return "tensor" not in rest
    return not isinstance(value, list | dict)


def _is_sane(layout: TensorLayout) -> bool:
    return (
        len(layout.shape) == len(layout.strides) <= MOST_DIMENSIONS
        and all(0 <= number <= MOST_ELEMENTS for number in (*layout.shape, *layout.strides))
        and math.prod(layout.shape) <= MOST_ELEMENTS
    )

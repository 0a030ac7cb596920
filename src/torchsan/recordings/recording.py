"""A recording: two files for each process, capsules, and a manifest that is written last and vouches for them."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torchsan.recordings.files import (
    MOST_RECORD_BYTES,
    Unreadable,
    encode_record,
    open_inside,
    parse_record,
    read_record,
)
from torchsan.recordings.records import Place, StepPrints, Summary

FORMAT = 1
MANIFEST = "recording.json"
SUMMARY, FINGERPRINTS = ".summary.json", ".calls.jsonl"
MOST_FILES = 20_000
MOST_FILE_BYTES = 4 << 30


class Order(NamedTuple):
    """What the supervisor asks of each process."""

    settings: list[str]
    folder: str | None = None
    """None to apply the settings, and record nothing."""
    cap: int = 0

    def encode(self) -> str:
        return json.dumps(self._asdict())


@dataclass(frozen=True)
class Manifest:
    command: list[str]
    scripts: dict[str, str]
    """The SHA-256 of each script that the command names."""
    settings: list[str]
    status: int | None
    has_failed: bool
    interrupted_by: int | None
    problems: list[tuple[str, str, str]]
    """What kept torchsan from watching all of the run: each one's outcome, message and fix."""
    files: dict[str, tuple[int, str]] = field(default_factory=dict)
    """The size and SHA-256 of each."""
    format: int = FORMAT

    def seal(self, folder: str) -> None:
        files = {}
        for name in sorted(os.listdir(folder)):
            if name.endswith((SUMMARY, FINGERPRINTS)):
                with open_inside(folder, name) as file:
                    files[name] = os.fstat(file.fileno()).st_size, hashlib.file_digest(file, "sha256").hexdigest()
        with open(os.path.join(folder, MANIFEST), "xb") as manifest:
            manifest.write(encode_record(replace(self, files=files)))


class Process:
    def __init__(self, folder: str, stem: str, *, has_fingerprints: bool) -> None:
        self._folder, self._stem, self._has_fingerprints = folder, stem, has_fingerprints
        self.summary = read_record(Summary, folder, stem + SUMMARY)

    def place(self, number: int) -> Place:
        if not 0 <= number < len(self.summary.places):
            raise Unreadable(f"{self._folder} is damaged: it names a place that it does not describe")
        return self.summary.places[number]

    def steps(self) -> Iterator[StepPrints]:
        """One at a time, so that memory does not grow with the length of the run."""
        if self._has_fingerprints:
            with open_inside(self._folder, self._stem + FINGERPRINTS) as file:
                while line := file.readline(MOST_RECORD_BYTES + 1):
                    if line.endswith(b"\n") or len(line) > MOST_RECORD_BYTES:  # A killed process may tear its last.
                        yield parse_record(StepPrints, line, os.path.join(self._folder, self._stem + FINGERPRINTS))

    def capsule(self, number: int | None) -> str | None:
        path = capsule_path(self._folder, self._stem, number or 0)
        return path if number is not None and os.path.isdir(path) and not os.path.islink(path) else None


class Recording:
    def __init__(self, folder: str) -> None:
        self.folder = os.path.abspath(folder)
        if not os.path.isdir(folder):
            raise Unreadable(f"{folder} is not a recording: there is no such directory")
        if not os.path.lexists(os.path.join(folder, MANIFEST)):
            raise Unreadable(f"{folder} has no {MANIFEST}: it is not a recording, or `record` did not finish")
        self.manifest = read_record(Manifest, folder, MANIFEST, version=FORMAT)
        files = self.manifest.files
        if len(files) > MOST_FILES:
            raise Unreadable(f"{folder} lists more than {MOST_FILES} files")
        for name, (size, digest) in files.items():
            _verify(folder, name, size, digest)
        stems = [name.removesuffix(SUMMARY) for name in files if name.endswith(SUMMARY)]
        processes = (Process(self.folder, stem, has_fingerprints=stem + FINGERPRINTS in files) for stem in stems)
        self.processes = sorted(processes, key=lambda process: (process.summary.rank or 0, process.summary.started))


def capsule_path(folder: str, stem: str, number: int) -> str:
    return os.path.join(folder, f"capsule-{stem}-{number}")


def _verify(folder: str, name: str, size: int, digest: str) -> None:
    with open_inside(folder, name) as file:
        found = os.fstat(file.fileno()).st_size
        if found > MOST_FILE_BYTES:
            raise Unreadable(f"{name!r} in {folder} is larger than {MOST_FILE_BYTES >> 30} GB")
        if found < size:
            raise Unreadable(f"{folder} is truncated: {name!r} has {found} of its {size} bytes")
        if hashlib.file_digest(file, "sha256").hexdigest() != digest:
            raise Unreadable(f"{folder} is damaged: {name!r} has changed since it was recorded")

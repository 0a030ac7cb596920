"""A recording: two files for each process, capsules, and a manifest with their checksums, written last."""

import hashlib
import json
import os
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torchsan.recordings.records import encode_record
from torchsan.stored.files import open_stored

FORMAT = 1
MANIFEST = "recording.json"
SUMMARY, FINGERPRINTS = ".summary.json", ".calls.jsonl"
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
    """The size and SHA-256 of each file."""
    format: int = FORMAT

    def seal(self, folder: str) -> None:
        """Write the manifest, with the size and digest of each file that the processes wrote."""
        files = {}
        for name in sorted(os.listdir(folder)):
            if name.endswith((SUMMARY, FINGERPRINTS)):
                with open_stored(os.path.join(folder, name), MOST_FILE_BYTES) as file:
                    files[name] = os.fstat(file.fileno()).st_size, hashlib.file_digest(file, "sha256").hexdigest()
        with open(os.path.join(folder, MANIFEST), "xb") as manifest:
            manifest.write(encode_record(replace(self, files=files)))


def capsule_path(folder: str, stem: str, number: int) -> str:
    return os.path.join(folder, f"capsule-{stem}-{number}")

"""Where things lie in a run directory."""

import contextlib
import json
import os
import time

from torchsan.events.files import UnreadableRun, create_private, open_stored

FORMAT = 1
MOST_MANIFEST_BYTES = 64 << 10
MOST_SEGMENT_BYTES = 32 << 20
OTHER_NODE_SECONDS = 0.2
"""For a node that has just created the manifest to fill it."""


class RunDirectory:
    # os.path, not pathlib: this is imported at the start of every Python process in the command.
    def __init__(self, path: str) -> None:
        self.path = os.path.realpath(path)
        self.manifest = os.path.join(self.path, "run.json")
        self.events = os.path.join(self.path, "events")
        self.ranks = os.path.join(self.path, "ranks")
        self.originals = os.path.join(self.path, "originals")
        self.touched = os.path.join(self.path, "touched")
        self.ending_flag = os.path.join(self.events, "ending")
        self.step_limit_flag = os.path.join(self.events, "step-limit")
        self._incomplete_flag = os.path.join(self.events, "incomplete")
        self._spare_flag = os.path.join(self.events, "spare")

    @property
    def parts(self) -> tuple[str, ...]:
        return self.manifest, self.events, self.ranks, self.originals, self.touched

    def create(self) -> None:
        """Several nodes may do this at once. Raises FileExistsError rather than write over anyone's files."""
        os.makedirs(self.path, mode=0o700, exist_ok=True)
        taken = [part for part in self.parts if os.path.lexists(part)]
        if taken and not os.path.lexists(self.manifest):
            raise FileExistsError(f"it already holds `{os.path.basename(taken[0])}`")
        try:
            with open(create_private(self.manifest, os.O_EXCL), "w", encoding="utf-8") as file:
                json.dump({"format": FORMAT, "started": time.time()}, file)
        except FileExistsError:
            time.sleep(OTHER_NODE_SECONDS)
            self.started()
        except OSError:
            with contextlib.suppress(OSError):  # An empty one would bar the directory for good.
                os.remove(self.manifest)
            raise
        for folder in self.parts[1:]:
            os.makedirs(folder, mode=0o700, exist_ok=True)
        os.close(create_private(self._spare_flag))

    @property
    def is_complete(self) -> bool:
        return not os.path.lexists(self._incomplete_flag)

    def mark_incomplete(self) -> None:
        """A file can still be renamed where there is no room for a new one."""
        with contextlib.suppress(OSError):
            os.rename(self._spare_flag, self._incomplete_flag)

    def started(self) -> float:
        """When the run began. Also proves that the directory is a run, in a format that we know."""
        try:
            with open_stored(self.manifest, MOST_MANIFEST_BYTES) as file:
                manifest = json.load(file)
            version, started = manifest["format"], float(manifest["started"])
        except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise UnreadableRun(f"{self.path} is not a run directory: it has no readable run.json") from error
        if version != FORMAT:
            raise UnreadableRun(f"{self.path} has format {version!r}, and this torchsan reads format {FORMAT}")
        return started

    def original_of(self, path: str) -> str:
        """Where the copy of a file that the command overwrote or deleted is kept."""
        return os.path.join(self.originals, path.lstrip(os.sep))

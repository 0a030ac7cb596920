"""Where things lie in a run directory."""

import contextlib
import json
import os
import time

from torchsan.stored.files import Missing, Unreadable, create_private, load_json, names_in, open_stored

FORMAT = 1
MOST_MANIFEST_BYTES = 64 << 10
MOST_SEGMENT_BYTES = 32 << 20
OTHER_NODE_SECONDS = 0.2
"""How long a node that has just created the manifest gets to fill it."""


def state_folder() -> str:
    """The user's state folder. Not the cache, since it may hold the only copy of an overwritten checkpoint."""
    return os.path.join(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "torchsan")


def new_node() -> str:
    return os.urandom(6).hex()


def node_of(log: str) -> str:
    """The node in the name of a log or of one of its segments."""
    return "".join(log.partition(".")[0].split("-")[2:3])


class RunDirectory:
    """The paths in a run directory, for one node. A node is one `torchsan run` with the processes of its command."""

    # os.path, not pathlib: this is imported at the start of every Python process in the command.
    def __init__(self, path: str, node: str = "") -> None:
        self.path, self.node = os.path.realpath(path), node
        self.manifest = os.path.join(self.path, "run.json")
        self.events = os.path.join(self.path, "events")
        self.ranks = os.path.join(self.path, "ranks")
        self.files = os.path.join(self.path, "files")
        self.held_uploads = os.path.join(self.files, f"held-{node}")
        self.originals = os.path.join(self.path, "originals")
        """Only in stored runs that have no undo log."""
        self.training_signal = os.path.join(self.events, "training")
        """A path that never exists. Removing it tells a rehearsal's keeper that the training begins."""
        self.scratch_signal = os.path.join(self.events, "scratch")
        """Followed by an absolute path, tells the keeper in the same way that this file must not stay."""
        self.ending_flag = self._flag("ending")
        self.ended_flag = self._flag("ended")
        self.step_limit_flag = self._flag("step-limit")
        self.spare_flag = self._flag("spare")
        """Renamed to say that a log is incomplete, which works even where there is no room for a new file."""
        self._incomplete_flag = self._flag("incomplete")

    def _flag(self, name: str) -> str:
        return os.path.join(self.events, f"{name}-{self.node}" if self.node else name)

    def of_node(self, node: str) -> "RunDirectory":
        return RunDirectory(self.path, node)

    @property
    def parts(self) -> tuple[str, ...]:
        return self.manifest, self.events, self.ranks, self.files

    def create(self) -> None:
        """Create the directory, as several nodes may at once. Raise FileExistsError rather than overwrite a file."""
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
        os.close(create_private(self.spare_flag))

    @property
    def is_complete(self) -> bool:
        return not os.path.lexists(self._incomplete_flag)

    def mark_incomplete(self) -> None:
        with contextlib.suppress(OSError):
            os.rename(self.spare_flag, self._incomplete_flag)

    def started(self) -> float:
        """Read when the run began, and so check that the directory is a run, in a format that we know."""
        try:
            with open_stored(self.manifest, MOST_MANIFEST_BYTES) as file:
                manifest = load_json(file.read())
            version, started = manifest["format"], float(manifest["started"])
        except (Missing, OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise Unreadable(f"{self.path} is not a run directory: it has no readable run.json") from error
        if version != FORMAT:
            raise Unreadable(f"{self.path} has format {version!r}, and this torchsan reads format {FORMAT}")
        return started

    def log_sizes(self) -> dict[str, int]:
        """The bytes in each segment of a log, by its path in the directory."""
        sizes = {}
        for folder in self.events, self.ranks:
            for name in names_in(folder):
                if name.endswith(".jsonl"):
                    with contextlib.suppress(OSError):
                        sizes[f"{os.path.basename(folder)}/{name}"] = os.lstat(os.path.join(folder, name)).st_size
        return sizes

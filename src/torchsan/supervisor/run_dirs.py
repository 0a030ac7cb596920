"""A place for a run whose directory the user did not choose."""

import os
import tempfile
import time

from torchsan.events import RunDirectory


def automatic_run_directory() -> RunDirectory:
    # State, not cache: it may hold the only copy of a checkpoint that the rehearsal overwrote.
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    parent, stamp = os.path.join(state, "torchsan", "runs"), time.strftime("%Y%m%d-%H%M%S-")
    try:
        os.makedirs(parent, mode=0o700, exist_ok=True)
        return RunDirectory(tempfile.mkdtemp(prefix=stamp, dir=parent))
    except OSError:
        return RunDirectory(tempfile.mkdtemp(prefix=f"torchsan-{stamp}"))

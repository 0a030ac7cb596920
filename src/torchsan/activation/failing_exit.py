"""Remember the error behind a `sys.exit(1)`. Hydra and many scripts catch the fatal error, print it and exit."""

import sys
from collections.abc import Callable
from typing import Any

from torchsan.probe.patches import Patches


class FailingExit:
    error: BaseException | None = None
    """What was being handled at the latest request to exit with a failure. The request may yet be caught."""

    def __init__(self, patches: Patches) -> None:
        patches.wrap(sys, "exit", self._exit)

    def _exit(self, original: Callable[..., None], status: Any = None, /) -> None:
        self.error = None if status in (None, 0) else sys.exception()
        original(status)

"""Save time that a process spends on housekeeping, in ways that leave the script's results as they are."""

import atexit
import contextlib
import gc
import os
from collections.abc import Iterator

from torchsan.config import ProbeOptions

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
THRESHOLDS = {M_MMAP_THRESHOLD: 32 << 20, M_TRIM_THRESHOLD: 512 << 20}
"""The first is the most that glibc takes. Larger blocks go back to the system at once, which bounds the peak."""


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """Look for garbage once, after lasting objects have been made. Else that takes a quarter of torch's imports.

    This is for short runs only: it leaves holes in the heap, which slow a step that is bound by dispatch by 1 to 2%.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.collect(1)
            gc.enable()


def keep_freed_memory(options: ProbeOptions) -> None:
    """Have glibc keep freed memory in a rehearsal, as a GPU's allocator does, unless the user has tuned it."""
    is_tuned = any(name.startswith("MALLOC_") and name.endswith("_") for name in os.environ)
    if options.is_rehearsal and not (options.full_size or is_tuned or "malloc" in os.environ.get("GLIBC_TUNABLES", "")):
        import ctypes

        if hasattr(libc := ctypes.CDLL(None), "gnu_get_libc_version"):
            for parameter, value in THRESHOLDS.items():
                libc.mallopt(parameter, value)


def skip_last_collections(options: ProbeOptions) -> None:
    """Leave the garbage to the system at exit, if the script's files are thrown away. To collect it takes a second."""

    def freeze() -> None:
        is_cut_short = options.tracing and os.path.exists(options.run.step_limit_flag)
        if is_cut_short or options.full_size or options.patched is not None:
            gc.freeze()

    atexit.register(freeze)

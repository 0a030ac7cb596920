"""How much of the host's memory is left. The virtual GPUs live in it."""

import contextlib
import re
from pathlib import Path

MEMINFO = Path("/proc/meminfo")
CGROUP = Path("/sys/fs/cgroup")


def available_memory() -> int | None:
    """Return the bytes left before the kernel starts to kill processes, or None if the system does not tell."""
    figures = []
    with contextlib.suppress(OSError, KeyError):
        kibibytes = _table(MEMINFO)
        figures.append((kibibytes["MemAvailable"] + kibibytes["SwapFree"]) << 10)
    with contextlib.suppress(OSError, KeyError, ValueError):  # A container without a limit has "max".
        limit, used = (int((CGROUP / name).read_text()) for name in ("memory.max", "memory.current"))
        cache = _table(CGROUP / "memory.stat")
        figures.append(limit - used + cache["inactive_file"] + cache["active_file"])
    return min(figures, default=None)


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):? +(\d+)", path.read_text(), re.MULTILINE)}

"""What the tests of a rehearsal's files share."""

import os
import stat
import sys
import tempfile
import time
from pathlib import Path

import pytest
from harness import TIMEOUT, command_line

from torchsan.rehearsal import syscalls

needs_filter = pytest.mark.skipif(not syscalls._is_supported(), reason="needs Linux 5.5")
WITHOUT_FILTER = (
    "import sys; from torchsan import cli; from torchsan.rehearsal import syscalls; "
    "syscalls._is_supported = lambda: False; sys.exit(cli.main())"
)
FIRST_BATCH = """
import contextlib, json, os
with contextlib.suppress(OSError):
    os.rmdir(json.loads(os.environ["TORCHSAN_OPTIONS"])["run_dir"] + "/events/training")
"""
"""Stands for a first batch, in scripts that do without the seconds that importing torch takes."""


def command(*arguments, only_python=False):
    return [sys.executable, "-c", WITHOUT_FILTER, *map(str, arguments)] if only_python else command_line(*arguments)


def tree(top):
    """Each path's kind and permissions, and for a file its content and time."""
    found = {}
    for folder, folders, files in os.walk(top):
        for path in (Path(folder, name) for name in folders + files):
            status = path.lstat()
            is_file = stat.S_ISREG(status.st_mode)
            held = (path.read_bytes(), status.st_mtime_ns) if is_file else path.is_symlink() and os.readlink(path)
            found[str(path.relative_to(top))] = stat.filemode(status.st_mode), held
    return found


def other_file_system(beside):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == os.stat(beside).st_dev:
        pytest.skip("needs a second file system")
    return tempfile.TemporaryDirectory(dir="/dev/shm")


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)

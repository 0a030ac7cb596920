"""The threads that hear of changes, from the kernel or over a socket, and answer for the keeper."""

import contextlib
import json
import os
import select
import shutil
import socket
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from torchsan.rehearsal import audit, syscalls
from torchsan.rehearsal.changes import Change
from torchsan.rehearsal.syscalls import Listener

T = TypeVar("T")
MESSAGE_SECONDS = 10


def socket_folder(node: str) -> str:
    """Return the folder for a node's socket. The run directory's path may be too long for one."""
    return os.path.join(tempfile.gettempdir(), f"torchsan-{node}")


class Service:
    def __init__(self, node: str) -> None:
        self.listener: Listener | None = None
        self._filtered = ThreadPoolExecutor(1)
        self._receiver: threading.Thread | None = None
        self._is_closing = False
        self._socket = socket.socket(socket.AF_UNIX)
        self._stop_reader, self._stop_writer = os.pipe()
        self._thread: threading.Thread | None = None
        self.address = ""
        """Empty if there is no place for a socket. Processes that need one then refuse to change the user's files."""
        self.folder = None
        with contextlib.suppress(OSError):
            os.mkdir(socket_folder(node), 0o700)
            self.folder = socket_folder(node)
            self._socket.bind(address := os.path.join(self.folder, "keeper"))
            self._socket.listen(socket.SOMAXCONN)
            self.address = address

    def filter(self, node: str) -> None:
        """Put a thread of ours under the kernel's filter, if there is one. A thread is never rid of it."""
        self.listener = self._filtered.submit(syscalls.filter_this_thread, node).result()

    def run_filtered(self, function: Callable[[], T]) -> T:
        return self._filtered.submit(function).result()

    def start(self, before: audit.Announce, pause: Callable[[], float | None]) -> None:
        """Start serving. `pause` is called between changes, and returns the seconds until its next call is due."""
        self._thread = threading.Thread(target=self._serve, args=(before, pause), name="torchsan-files", daemon=True)
        self._thread.start()
        if self.listener:
            self._receiver = threading.Thread(target=self._receive, args=(self.listener, before), daemon=True)
            self._receiver.start()

    def close(self) -> None:
        self._is_closing = True
        os.write(self._stop_writer, b".")
        if self._receiver:
            self._filtered.submit(os.rmdir, os.devnull)  # A call that wakes it, and fails.
            self._receiver.join()
        if self._thread:
            self._thread.join()
        self._socket.close()
        for descriptor in self._stop_reader, self._stop_writer, *([self.listener.descriptor] if self.listener else []):
            os.close(descriptor)
        self._filtered.shutdown()
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _receive(self, listener: Listener, before: audit.Announce) -> None:
        """Wait in the kernel itself, so that a call is taken up before a signal can interrupt it."""
        while not self._is_closing:
            listener.answer(before)

    def _serve(self, before: audit.Announce, pause: Callable[[], float | None]) -> None:
        audit.this_thread.is_exempt = True
        poll = select.poll()
        poll.register(self._stop_reader, select.POLLIN)
        if self.address:
            poll.register(self._socket, select.POLLIN)
        while True:
            for descriptor, _ in poll.poll(None if (seconds := pause()) is None else seconds * 1000):
                if descriptor == self._stop_reader:
                    return
                self._answer_socket(before)

    def _answer_socket(self, before: audit.Announce) -> None:
        with contextlib.suppress(OSError, TypeError, ValueError), self._socket.accept()[0] as connection:
            connection.settimeout(MESSAGE_SECONDS)
            change = Change(*json.loads(connection.makefile("rb").read()))
            connection.sendall(str(before(change)).encode())

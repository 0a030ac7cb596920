"""Start Python processes by forking one that has already imported torch, which saves each of them seconds.

Inside `forked_pythons()`, `subprocess` and `multiprocessing` ask a *spare* for each new Python: an idle process in
which no program has run. The spare forks twice, and the asker adopts the grandchild, so waiting, signals and the
process tree work as usual. The new process keeps a spare of its own, for the command or the ranks that it starts.
It then runs `sitecustomize` and its program, and sees torch only once it imports it.

What differs from a real start: `torch._dynamo`, and with it FSDP, was imported before torchsan's patches, torch has
read the environment earlier, all processes share one hash seed, /proc shows the first spare's arguments and
environment, and the kernel's file filter is not inherited, so a rehearsal hears of writes through its audit hook.
Mark a test `cold` if that matters.
"""

import _posixsubprocess
import contextlib
import copy
import ctypes
import fcntl
import functools
import gc
import importlib
import multiprocessing
import os
import pickle
import runpy
import socket
import subprocess
import sys
import tempfile
import threading
import time
from typing import NamedTuple
from unittest import mock

# Not the frameworks: they look at the GPUs as they are imported, so they must come after torchsan's patches.
PRELOADED = "torch", "torch._dynamo", "jinja2", "psutil", "rich.console"
HOOKED = "torch", "torch.jit"
"""The preloaded modules whose import torchsan waits for."""
PR_SET_CHILD_SUBREAPER, PR_GET_CHILD_SUBREAPER = 36, 37
MOST_BYTES, MOST_DESCRIPTORS = 1 << 20, 200
real_fork_exec = _posixsubprocess.fork_exec


class Request(NamedTuple):
    arguments: list[str]
    folder: str
    environment: dict[str, str]
    descriptors: list[int]
    """The numbers that the descriptors sent along get in the new process."""
    has_own_session: bool


class Spare:
    """The asker's end of the channel to a spare."""

    def __init__(self, channel):
        self._channel, self._owner, self._lock = channel, os.getpid(), threading.Lock()

    def patches(self):
        stack = contextlib.ExitStack()
        stack.enter_context(mock.patch.object(_posixsubprocess, "fork_exec", self.fork_exec))
        stack.enter_context(mock.patch.multiple(subprocess, _fork_exec=self.fork_exec, _USE_POSIX_SPAWN=False))
        return stack

    def fork_exec(self, *call):
        """Replaces the function through which the standard library starts every process."""
        words, _, _, kept, folder, variables, stdin, _, _, stdout, _, stderr, _, errors, _, has_own_session = call[:16]
        umask, preexec_fn = call[20:22]
        words = list(map(os.fsdecode, words))
        is_plain = umask < 0 and preexec_fn is None and os.getpid() == self._owner
        if not (is_plain and words[0] == sys.executable and _program_in(words)):
            return real_fork_exec(*call)
        descriptors = {number: number if fd < 0 else fd for number, fd in enumerate([stdin, stdout, stderr])}
        descriptors |= {fd: fd for fd in kept if fd != errors}
        environment = os.environ if variables is None else (os.fsdecode(each).split("=", 1) for each in variables)
        request = Request(words, os.path.abspath(folder or "."), dict(environment), [*descriptors], has_own_session)
        with self._lock, _adopting_orphans():
            socket.send_fds(self._channel, [pickle.dumps(tuple(request))], descriptors.values())
            return int(self._channel.recv(MOST_BYTES))


def forked_pythons():
    return _first_spare()[0].patches()


@functools.cache
def _first_spare():
    ours, theirs = _channel()
    # The supervisor would take a process called `python` with this environment for torch out of its reach.
    name = os.path.join(os.path.dirname(sys.executable), "forked-python")
    process = subprocess.Popen(
        [name, "-c", f"__import__('forking').serve({theirs.fileno()}, {sys.executable!r})()"],
        executable=sys.executable,
        cwd=os.path.dirname(__file__),
        env={**os.environ, "PYTHONPATH": "", "OMP_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=[theirs.fileno()],
    )
    theirs.close()
    return Spare(ours), process


def _channel():
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


@contextlib.contextmanager
def _adopting_orphans():
    prctl, before = ctypes.CDLL(None).prctl, ctypes.c_int()
    prctl(PR_GET_CHILD_SUBREAPER, ctypes.byref(before), 0, 0, 0)
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, before.value, 0, 0, 0)


def _program_in(words):
    """Return the words from the script, `-m` or `-c` on. Empty if a flag needs a real start."""
    program = words[1:]
    while program and program[0] in ("-B", "-P", "-u"):
        del program[0]
    return program if program and (program[0] in ("-m", "-c") or program[0].endswith(".py")) else []


def serve(descriptor, executable):
    """Be a spare until the asker ends. Returns only in a new process, with the function that runs its program.

    The caller runs that function, so that no frame of this file lies under the program's.
    """
    channel, sys.executable = socket.socket(fileno=descriptor), executable
    for name in PRELOADED:
        importlib.import_module(name)
    del sys.path[0]
    gc.freeze()
    while True:
        message, descriptors, *_ = socket.recv_fds(channel, MOST_BYTES, MOST_DESCRIPTORS)
        if not message:
            os._exit(0)
        request = Request(*pickle.loads(message))
        if _fork_orphan():
            if request.has_own_session:
                os.setsid()
            channel.send(b"%d" % os.getpid())
            channel.close()
            ours, channel = _channel()
            if os.fork():
                channel.close()
                return _start(request, descriptors, ours)
            ours.close()
        for each in descriptors:
            os.close(each)


def _fork_orphan():
    """Return True in a grandchild, once it has been adopted, and False in the caller."""
    if child := os.fork():
        os.waitpid(child, 0)
        return False
    parent = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == parent:
        time.sleep(0.001)
    return True


def _start(request, descriptors, channel):
    """Do what `exec` and Python's start-up would, and return the function that runs the program."""
    channel, *moved = _move_above(max(request.descriptors), [channel.detach(), *descriptors])
    for number, descriptor in zip(request.descriptors, moved, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    Spare(socket.socket(fileno=channel)).patches().pop_all()
    os.chdir(request.folder)
    os.environ.clear()
    os.environ.update(request.environment)
    tempfile.tempdir, multiprocessing.process.ORIGINAL_DIR = None, request.folder
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    sys.meta_path.insert(0, HiddenTorch())

    kind, *rest = program = _program_in(request.arguments)
    flags = request.arguments[1 : -len(program)]
    if "-u" in flags:
        sys.stdout.reconfigure(line_buffering=True)
    sys.orig_argv, sys.argv = request.arguments, [kind, *rest[1:]] if kind in ("-m", "-c") else program
    sys.path[:0] = map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    sys.path_importer_cache.clear()
    sys.modules.pop("sitecustomize", None)
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("sitecustomize")
    if "-P" not in flags:
        sys.path.insert(0, {"-m": request.folder, "-c": ""}.get(kind, os.path.dirname(os.path.realpath(kind))))

    main = vars(sys.modules["__main__"])
    if kind == "-m":
        return functools.partial(runpy._run_module_as_main, rest[0])
    if kind == "-c":
        return functools.partial(exec, rest[0], main)
    path = main["__file__"] = os.path.abspath(kind)
    sys.audit("cpython.run_file", path)
    with open(path, "rb") as script:
        return functools.partial(exec, compile(script.read(), path, "exec"), main)


def _move_above(number, descriptors):
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, number + 1) for each in descriptors]
    for each in descriptors:
        os.close(each)
    return moved


class HiddenTorch:
    """Keeps torch out of `sys.modules` until the program imports it, so that torchsan's import hooks act as usual."""

    def __init__(self):
        names = [name for name in sys.modules if name.partition(".")[0] in ("torch", "functorch")]
        self._modules = {name: sys.modules.pop(name) for name in names}
        self._specs = {name: self._modules[name].__spec__ for name in HOOKED}

    def find_spec(self, name, path, target=None):
        if name not in self._specs:
            return None
        spec = copy.copy(self._specs[name])
        spec.loader = copy.copy(self)  # A hook changes the loader that it is given.
        return spec

    def create_module(self, spec):
        return self._modules[spec.name]

    def exec_module(self, module):
        module.__spec__ = self._specs[module.__name__]
        sys.modules.update({name: each for name, each in self._modules.items() if name not in HOOKED})
        for name in HOOKED:
            importlib.import_module(name)

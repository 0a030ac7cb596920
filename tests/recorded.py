"""Record a program in this process, which is quick, and plant faults in its kernels."""

import contextlib
import os
import runpy
import warnings
from unittest import mock

import torch
from harness import shown

from torchsan.activation.activate import activate
from torchsan.activation.uncaught import UncaughtErrors
from torchsan.config import ProbeOptions
from torchsan.config.sides import parse_settings
from torchsan.diff.compare import Comparison, Side
from torchsan.diff.replay import replay
from torchsan.probe import bus
from torchsan.probe.events.program import Exit
from torchsan.recordings import Manifest, Order
from torchsan.recordings.reading import Recording, read_capsule
from torchsan.runlog import EventReader, EventWriter, Kind, RunDirectory

SEEDED = "import torch; import torch.nn.functional as F; from torch import nn; torch.manual_seed(0)\n"


@contextlib.contextmanager
def planted(op, kernel, dtypes=(torch.float32,)):
    """Calls of the op whose first argument has one of the dtypes go to `kernel(exact, *args)`."""
    original = torch.library.get_kernel(f"aten::{op}", "CPU")

    def dispatch(keys, /, *args, **kwargs):
        def exact(*args, **kwargs):
            return original.call_boxed(keys, *args, **kwargs)

        return kernel(exact, *args, **kwargs) if args[0].dtype in dtypes else exact(*args, **kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            library.impl(op, dispatch, "CPU", with_keyset=True)
        yield


@contextlib.contextmanager
def recording(folder, *words, cap=1 << 26):
    """What runs inside is recorded into the folder, which is sealed at the end."""
    folder.mkdir(parents=True)
    settings = parse_settings(words or ["cpu"])
    run = RunDirectory(f"{folder}.run")
    run.create()
    log, order = EventWriter(run), Order(list(settings.words), str(folder), cap)
    options = ProbeOptions(run.path, settings.virtual_gpus, recording=order.encode())
    threads = torch.get_num_threads()
    with mock.patch.dict(os.environ, settings.applied_to(os.environ)):
        probe = activate(options, log, UncaughtErrors(log))
        try:
            yield
            bus.publish(Exit())
        finally:
            probe.close()
            torch.set_num_threads(threads)
            torch.set_flush_denormal(False)
            torch.backends.mkldnn.enabled = True
    events = EventReader(run).read_new()
    problems = [tuple(event.data.values()) for event in events if event.kind == Kind.PROBLEM]
    Manifest(["train.py"], {}, list(settings.words), 0, False, None, problems).seal(str(folder))


def record(folder, script, *words, fault=None, **options):
    with planted(*fault) if fault else contextlib.nullcontext(), recording(folder, *words, **options):
        runpy.run_path(str(script), run_name="__main__")
    return folder


def replayed(folder, *words):
    return replay(folder, read_capsule(folder), parse_settings(words))


def compare(a, b):
    return shown(Comparison(Side("a", Recording(str(a))), Side("b", Recording(str(b)))).verdict())


def diff(script, a="cpu", b="cpu", fault=None):
    """The fault is on side b."""
    first = record(script.parent / "a", script, *a.split())
    return compare(first, record(script.parent / "b", script, *b.split(), fault=fault))

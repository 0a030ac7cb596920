"""Run a command several times from the same files, each time with a trace of its steps."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace

from torchsan.findings import Outcome, Problem, Verdict
from torchsan.runlog.layout import state_folder
from torchsan.supervisor.reruns import Reruns
from torchsan.supervisor.spec import RunSpec
from torchsan.tracing.order import Order

NOT_FOR_TRACES = ("steps", "watch_only", "keep_going", "keep_files", "full_size", "nodes")
"""The project's settings for `run` that do not apply."""


class TracedRuns(Reruns):
    def __init__(self, folder: str, say: Callable[[str], None]) -> None:
        super().__init__()
        self.folder, self.say = folder, say

    def traced(self, spec: RunSpec, order: Order, what: str) -> Verdict:
        self.say(what)
        os.makedirs(order.folder, exist_ok=True)
        return self.run(replace(spec, tracing=order.encode(), outputs=(self.folder,)))


@contextlib.contextmanager
def traced_runs(say: Callable[[str], None]) -> Iterator[TracedRuns]:
    """Traces hold weights and samples, so they lie in a private folder, and go when the command ends."""
    try:
        os.makedirs(state_folder(), mode=0o700, exist_ok=True)
        folder = tempfile.mkdtemp(prefix="trace-", dir=state_folder())
    except OSError:
        folder = tempfile.mkdtemp(prefix="torchsan-trace-")
    try:
        yield TracedRuns(folder, say)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def is_cut_short(verdict: Verdict) -> bool:
    return verdict.has_failed or bool(verdict.problems) or verdict.interrupted_by is not None


def not_compared(verdict: Verdict, message: str, fix: str) -> Verdict:
    return replace(verdict, problems=[*verdict.problems, Problem(Outcome.NOTHING_OBSERVED, message, fix)])

"""Write findings and problems to the log, each once in an episode."""

import os
import threading
import traceback
from collections import Counter
from dataclasses import asdict, replace
from typing import Any

import torch
import torch.distributed as dist

from torchsan.activation.uncaught import describe
from torchsan.checks.labels import label, label_node
from torchsan.findings import Finding, Outcome, Problem
from torchsan.findings.handover import Handover
from torchsan.probe import bus, core
from torchsan.probe.events.faults import Failure, Fault, is_gpu_lost
from torchsan.probe.events.program import Exit, HandedOver, Unchecked, Unsupported
from torchsan.probe.loop.readings import Readings
from torchsan.runlog import Kind
from torchsan.runlog.marks import outline
from torchsan.runlog.secrets import without_secrets
from torchsan.runlog.writer import complain

MOST_REPEATS_LOGGED = 20


class FindingLog:
    def __init__(self) -> None:
        self.found: dict[object, Finding] = {}
        self.explained: dict[str, Finding] = {}
        """The findings that explain errors, by the first line of the error."""
        self.refusals: set[str] = set()
        """The first lines of the errors that CUDA would raise."""
        self.raises_logged = 0
        self._log = core.current.log
        self._problems: set[Problem] = set()
        self._remarks: set[str] = set()
        self._failed_at: set[object] = set()
        self._times_raised: Counter[object] = Counter()
        self.unlogged_raise: dict[str, Any] | None = None
        self._lock = threading.RLock()

    def explanations_of(self, error: BaseException) -> list[Finding]:
        """Return the findings that explain the error, or an earlier error whose text it quotes."""
        text = describe(error)
        return [finding for known, finding in list(self.explained.items()) if known in text]

    def add(self, finding: Finding) -> None:
        with self._lock:
            if (key := (finding.identity, finding.severity)) not in self.found:
                self.found[key] = finding
                self._log.write(Kind.FINDING, finding=_with_step_and_rank(finding).to_record())
                self._say_if_unlogged(finding)

    def add_raised(self, finding: Finding, fault: Fault) -> None:
        """Log an error that is raised into the script. The supervisor decides, at the end, whether it counts."""
        text = (str(fault.error).strip() or type(fault.error).__name__).splitlines()[0]
        finding, in_optimizer = _with_step_and_rank(finding), bool(fault.scene.selves(torch.optim.Optimizer))
        record = {
            "finding": finding.to_record(),
            "error": outline(text),
            "grad_enabled": torch.is_grad_enabled() or in_optimizer,
            "in_training": in_optimizer or any(module.training for module in fault.scene.modules),
        }
        with self._lock:
            self.explained[text] = finding
            if not isinstance(fault, Failure):
                self.refusals.add(text)
            self._times_raised[finding.identity] += 1
            self.unlogged_raise = record
            # A script that catches the error in each step would fill the disk.
            if self._times_raised[finding.identity] <= MOST_REPEATS_LOGGED:
                self.log_latest_raise()
            if self._times_raised[finding.identity] == 1:
                self._say_if_unlogged(finding)

    def add_internal_error(self, where: str, error: BaseException) -> None:
        if is_gpu_lost(error):  # The script's own kernel has failed, and its next call will say so.
            core.of_episode(Readings).stop()
            return
        frame = traceback.extract_tb(error.__traceback__)[-1]
        if (place := (where, frame.filename, frame.lineno)) in self._failed_at:  # A wrapper may fail in each step.
            return
        self._failed_at.add(place)
        message = f"{where} failed: {describe(error)} ({os.path.basename(frame.filename)}:{frame.lineno})"
        fix = (
            "make room on the disk" if isinstance(error, OSError) else "please report this, with the script if you can"
        )
        self._add_problem(Problem(Outcome.INTERNAL_ERROR, message, fix))

    @bus.on(bus.ListenerFailed)
    def on_listener_failed(self, failed: bus.ListenerFailed) -> None:
        self.add_internal_error("a part of the probe", failed.error)

    @bus.on(Unsupported)
    def on_unsupported(self, limit: Unsupported) -> None:
        where = label(limit.scene.site, "needs a real GPU")
        self._add_problem(Problem(Outcome.UNSUPPORTED, limit.what, limit.fix, where))

    @bus.on(HandedOver)
    def on_handover(self, event: HandedOver) -> None:
        settings = label_node(event.file, event.settings, f"configures the `{event.runner}` whose own code does this")
        if call := label(event.site):
            self._log.write(Kind.HANDED_OVER, **asdict(Handover(call, settings)))

    @bus.on(Unchecked)
    def on_unchecked(self, unchecked: Unchecked) -> None:
        if unchecked.remark not in self._remarks:
            self._remarks.add(unchecked.remark)
            self._log.write(Kind.UNCHECKED, remark=unchecked.remark)

    @bus.on(Exit)
    def log_latest_raise(self, _: object = None) -> None:
        if self.unlogged_raise is not None:
            self._log.write(Kind.RAISED, **self.unlogged_raise)
            self.unlogged_raise = None
            self.raises_logged += 1

    def _add_problem(self, problem: Problem) -> None:
        if problem not in self._problems:
            self._problems.add(problem)
            self._log.write(Kind.PROBLEM, **asdict(problem))

    def _say_if_unlogged(self, finding: Finding) -> None:
        if self._log.unwritten:
            place = f" at {finding.cause.file}:{finding.cause.line}" if finding.cause else ""
            complain(f"{finding.severity}[{finding.rule.id}]{place}: {without_secrets(finding.message)}")


def _with_step_and_rank(finding: Finding) -> Finding:
    """Return the finding with its step and rank filled in."""
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else os.environ.get("RANK", "")
    step = core.step_number() if finding.step is None else finding.step
    return replace(finding, step=step, ranks=[int(rank)] if str(rank).isdecimal() else [])

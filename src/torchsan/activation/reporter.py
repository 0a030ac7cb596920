"""Run the checks on what happens, and log what they find."""

import os
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch
import torch.distributed as dist

from torchsan.activation.uncaught import describe
from torchsan.checks import Check, label
from torchsan.events import EventWriter, Kind
from torchsan.events.marks import outline
from torchsan.events.secrets import without_secrets
from torchsan.events.writer import complain
from torchsan.findings import Finding, Outcome, Problem
from torchsan.probe import bus, optimizers
from torchsan.probe.episodes import NewEpisode
from torchsan.probe.faults import Failure, Fault
from torchsan.probe.handlers import would_be_handled
from torchsan.probe.happenings import Exit, OptimizerCreated, Step, Unsupported
from torchsan.probe.patches import Patches

MOST_REPEATS_LOGGED = 20
STEPS_ALL_LOGGED, STEP_LOG_SECONDS, STEP_LOG_SHARE = 100, 5, 0.01
"""Steps are logged ever less often, so the log of a month holds about a thousand."""


class Reporter:
    def __init__(self, log: EventWriter, make_checks: Callable[[], list[Check]], *, keep_going: bool) -> None:
        self._log = log
        self._make_checks = make_checks
        self._keep_going = keep_going
        self._lock = threading.RLock()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._checks = self._make_checks()
        self._checks_by_kind: dict[type, list[Check]] = {}
        self._logged: dict[object, Finding] = {}
        self._problems: set[Problem] = set()
        self._times_raised: Counter[object] = Counter()
        self._explained: dict[str, Finding] = {}
        self._refusals: set[str] = set()
        self._unlogged_raise: dict[str, Any] | None = None
        self._began, self._next_step_log = time.monotonic(), 0.0
        self._stepped_in: int | None = None
        self._has_optimizer = False

    def install(self, patches: Patches) -> None:
        for kind in {kind for check in self._checks for kind in check.kinds if not issubclass(kind, Fault)}:
            bus.subscribe(patches, kind, self._on_happening)
        bus.subscribe(patches, Fault, self._on_fault)
        bus.subscribe(patches, Unsupported, self._on_unsupported)
        bus.subscribe(patches, OptimizerCreated, self._on_optimizer)
        bus.subscribe(patches, Step, self._on_step)
        bus.subscribe(patches, Exit, self._on_exit)
        bus.subscribe(patches, NewEpisode, lambda _: self._start_afresh())
        bus.subscribe(
            patches, bus.ListenerFailed, lambda failed: self.internal_error("a part of the probe", failed.error)
        )
        patches.wrap(threading, "excepthook", self._on_thread_death)
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def has_explained(self, error: BaseException) -> bool:
        """Also where the error has been raised anew, with the old one's text inside."""
        text = describe(error)
        return any(known in text for known in self._explained)

    def internal_error(self, where: str, error: BaseException) -> None:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{where} failed: {describe(error)} ({os.path.basename(frame.filename)}:{frame.lineno})"
        self._problem(Problem(Outcome.INTERNAL_ERROR, message, "please report this, with the script if you can"))

    def _on_thread_death(self, original: Callable[[Any], None], death: Any) -> None:
        """Nobody caught this error, though the command may yet end well."""
        if death.exc_value is not None:
            for text, finding in list(self._explained.items()):
                if text in describe(death.exc_value):
                    self._found(finding)
        original(death)

    def _on_happening(self, happening: object) -> None:
        for check in self._checks_for(happening):
            if finding := self._run(check, happening):
                self._found(finding)

    def _on_fault(self, fault: Fault) -> None:
        """One error has one explanation: that of the first check to offer any."""
        is_failure = isinstance(fault, Failure)
        if (is_failure and self._repeats_refusal(fault)) or fault.scene.is_at_debugger_prompt:
            return
        finding = next(filter(None, (self._run(check, fault) for check in self._checks_for(fault))), None)
        finding = finding or (self._warning_at(fault) if is_failure else None)
        if finding is None:
            return
        finding = self._situated(replace(finding, raises=True))
        if self._keep_going and fault.can_go_on and not would_be_handled(fault.error, fault.scene):
            fault.is_forgiven = True
            self._found(finding)
        else:
            self._raised(finding, fault)
            if fault.is_beyond_recovery:
                self._found(finding)

    def _repeats_refusal(self, failure: Fault) -> bool:
        """A refusal passes through `backward` or DataParallel on its way out."""
        return any(known in str(failure.error) for known in self._refusals)

    def _warning_at(self, fault: Fault) -> Finding | None:
        """A warning whose symptom is the line that now fails has turned out to be an error."""
        failed = label(fault.scene.site)
        for finding in self._logged.values():
            if (
                failed
                and finding.symptom
                and (finding.symptom.file, finding.symptom.line) == (failed.file, failed.line)
            ):
                return None if finding.raises or finding.rule.severity != "warning" else finding
        return None

    def _checks_for(self, happening: object) -> list[Check]:
        kind = type(happening)
        if kind not in self._checks_by_kind:
            self._checks_by_kind[kind] = [check for check in self._checks if issubclass(kind, check.kinds)]
        return self._checks_by_kind[kind]

    def _run(self, check: Check, happening: object) -> Finding | None:
        try:
            with bus.muted():
                return check.function(happening)
        except Exception as error:
            self._checks = [other for other in self._checks if other is not check]
            self._checks_by_kind = {}
            self.internal_error(f"the check `{check.function.__qualname__}`, now off,", error)
            return None

    def _situated(self, finding: Finding) -> Finding:
        rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else os.environ.get("RANK", "")
        step = optimizers.steps_done if finding.step is None else finding.step
        return replace(finding, step=step, ranks=[int(rank)] if str(rank).isdecimal() else [])

    def _found(self, finding: Finding) -> None:
        with self._lock:
            if (key := (finding.identity, finding.severity)) not in self._logged:
                self._logged[key] = finding
                self._log.write(Kind.FINDING, finding=self._situated(finding).to_record())
                self._say_if_unlogged(finding)

    def _say_if_unlogged(self, finding: Finding) -> None:
        if self._log.unwritten:
            place = f" at {finding.cause.file}:{finding.cause.line}" if finding.cause else ""
            complain(f"{finding.severity}[{finding.rule.id}]{place}: {without_secrets(finding.message)}")

    def _raised(self, finding: Finding, fault: Fault) -> None:
        """Whether it counts depends on how the command ends, and is for the supervisor to say."""
        text = (str(fault.error).strip() or type(fault.error).__name__).splitlines()[0]
        scene = fault.scene
        in_optimizer = bool(scene.selves(torch.optim.Optimizer))
        record = {
            "finding": finding.to_record(),
            "error": outline(text),
            "grad_enabled": torch.is_grad_enabled() or in_optimizer,
            "in_training": in_optimizer or any(module.training for module in scene.modules),
        }
        with self._lock:
            self._explained[text] = finding
            if not isinstance(fault, Failure):
                self._refusals.add(text)
            self._times_raised[finding.identity] += 1
            # A fallback that is taken in every step must not fill the disk.
            self._unlogged_raise = record
            if self._times_raised[finding.identity] <= MOST_REPEATS_LOGGED:
                self._log_raise()
            if self._times_raised[finding.identity] == 1:
                self._say_if_unlogged(finding)

    def _log_raise(self) -> None:
        if self._unlogged_raise is not None:
            self._log.write(Kind.RAISED, **self._unlogged_raise)
            self._unlogged_raise = None
            self._next_step_log = 0.0

    def _on_unsupported(self, limit: Unsupported) -> None:
        self._problem(Problem(Outcome.UNSUPPORTED, limit.what, limit.fix, label(limit.scene.site, "needs a real GPU")))

    def _problem(self, problem: Problem) -> None:
        if problem not in self._problems:
            self._problems.add(problem)
            self._log.write(Kind.PROBLEM, **asdict(problem))

    def _on_optimizer(self, _: OptimizerCreated) -> None:
        if not optimizers.steps_done and not self._has_optimizer:
            self._has_optimizer = True
            self._log.write(Kind.OPTIMIZER_CREATED)

    def _on_step(self, step: Step) -> None:
        self._unlogged_raise = None
        self._stepped_in = os.getpid()
        if (now := time.monotonic()) >= self._next_step_log or step.count <= STEPS_ALL_LOGGED:
            self._next_step_log = now + max(STEP_LOG_SECONDS, (now - self._began) * STEP_LOG_SHARE)
            self._log.write(Kind.STEP, count=step.count)

    def _on_exit(self, _: Exit) -> None:
        self._log_raise()
        if self._stepped_in == os.getpid():  # Each epoch's DataLoader workers inherit the count.
            self._log.write(Kind.STEP, count=optimizers.steps_done, at_exit=True)

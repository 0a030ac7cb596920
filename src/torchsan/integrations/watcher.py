"""One activation in this process, which is its own supervisor and gives a verdict on each episode."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from torchsan.activation.activate import activate
from torchsan.activation.uncaught import UncaughtErrors
from torchsan.config import ProbeOptions
from torchsan.config.user_options import Options
from torchsan.findings import Finding, Outcome, Problem, Verdict
from torchsan.findings.records import read_finding
from torchsan.findings.rules import CHECKED_BY_RUN
from torchsan.integrations import child_processes
from torchsan.integrations.files import BlockGuard
from torchsan.integrations.hangs import HangWatch
from torchsan.integrations.mocks import UnmockedWriter, unmocked
from torchsan.probe import bus, core
from torchsan.probe.distributed import rank
from torchsan.probe.events.program import Exit
from torchsan.probe.loop.readings import Readings
from torchsan.probe.patches import Patches
from torchsan.runlog import EventReader, Kind, RunDirectory
from torchsan.runlog.layout import new_node
from torchsan.supervisor import Gpus, judge
from torchsan.supervisor.raised import fatal_errors
from torchsan.uploads import hold_uploads


@dataclass
class Conclusion:
    verdict: Verdict
    raised: list[Finding] = field(default_factory=list)
    """All that was refused with an error, whether or not the code caught it."""
    ended_by: list[Finding] = field(default_factory=list)
    """The findings that explain the episode's own error."""


class Watcher:
    def __init__(self, gpus: Gpus, settings: Options, scratch: Sequence[str] = ()) -> None:
        """Start watching. Files in the `scratch` folders are not kept."""
        self._guard: BlockGuard | None = None
        self._gpus, self._disabled, self._pid = gpus, settings.disable, os.getpid()
        self._reported_of_ranks: set[object] = set()
        self._patches = Patches()
        try:
            self._install(settings, scratch)
        except BaseException:
            self.close()
            raise

    def _install(self, settings: Options, scratch: Sequence[str]) -> None:
        patches, gpus = self._patches, self._gpus
        self._run = RunDirectory(tempfile.mkdtemp(prefix="torchsan-"), new_node())
        patches.on_undo(lambda: shutil.rmtree(self._run.path, ignore_errors=True))
        self._run.create()
        self._log = UnmockedWriter(self._run)
        self._uncaught = UncaughtErrors(self._log)
        options = ProbeOptions(
            self._run.path,
            gpus.virtual,
            settings.keep_going,
            machine=os.urandom(8).hex(),
            gpu_memory=settings.gpu_memory,
            gpu_model=settings.gpu_model,
            user_code=settings.user_code,
            allow_uploads=settings.allow_uploads,
            node=self._run.node,
            disable=settings.disable,
        )
        if options.is_rehearsal:
            self._guard = BlockGuard(self._run, settings.runs_dir, scratch)
            patches.on_undo(self._guard.close)
            options = options._replace(keeper=self._guard.address)
        if options.holds_uploads:
            patches.on_undo(hold_uploads(self._log_upload, self._run.held_uploads))
        if not gpus.virtual and not gpus.real and torch.cuda.is_available():  # The driver reads its variable only once.
            patches.replace(torch.cuda, is_available=lambda: False, device_count=lambda: 0)
        child_processes.install(patches, options, gpus)
        self._hangs = HangWatch(self._run)
        patches.on_undo(self._hangs.close)
        self.probe = activate(options, self._log, self._uncaught)
        patches.on_undo(self.probe.close)
        self._log_start()

    def close(self) -> None:
        if os.getpid() == self._pid:  # A forked child leaves the run to its parent.
            self._patches.undo()

    def conclude(self, error: BaseException | None = None) -> Conclusion:
        """Judge what has happened since the last call, given the error that ended it."""
        try:
            with unmocked():
                return self._judge(error)
        except Exception as fault:
            problem = Problem(Outcome.INTERNAL_ERROR, f"torchsan could not read its log: {fault}", "please report this")
            return Conclusion(Verdict(problems=[problem], has_failed=error is not None))
        finally:
            self.probe.begin_episode()
            self._log_start()

    def _log_upload(self, service: str, what: str) -> None:
        self._log.write(Kind.UPLOAD_HELD, service=service, what=what)

    def _log_start(self) -> None:
        self._log.write(
            Kind.COMMAND_STARTED,
            command=[],
            virtual_gpus=self._gpus.virtual,
            real_gpus=self._gpus.real,
            families=CHECKED_BY_RUN,
            disabled=self._disabled,
        )
        self._log.write(Kind.TORCH_IMPORTED, version=str(torch.__version__))

    def _judge(self, error: BaseException | None) -> Conclusion:
        self._uncaught.hear(error)
        # The checks draw their last conclusions. A process group may live on, so the rank does not leave.
        core.of_episode(Readings).read()
        me = rank.current()
        rank.become(None)
        bus.publish(Exit())
        rank.become(me)
        with self._hangs.paused() as ranks:
            self._log.write(Kind.COMMAND_ENDED, status=int(error is not None), interrupted_by=None)
            try:
                verdict = judge([self._run], ranks=ranks, supervisor=self._log.process)
                events = EventReader(self._run).read_new()
            finally:
                for segment in Path(self._run.events).glob("*.jsonl"):
                    segment.unlink()
            hangs, drifts = ranks.faults(), ranks.drifts()
        # Ranks that outlive an episode still hold what was found in it.
        findings = [finding for finding in verdict.findings if finding.identity not in self._reported_of_ranks]
        with self._hangs.paused() as remaining:
            self._reported_of_ranks = (
                {finding.identity for finding in (*hangs, *drifts)} if remaining is ranks else set()
            )
        files, refusals = self._guard.take_changes() if self._guard else ([], [])
        return Conclusion(
            replace(verdict, findings=findings, problems=[*verdict.problems, *refusals], files=files, run_dir=None),
            raised=[read_finding(event.data["finding"]) for event in events if event.kind == Kind.RAISED],
            ended_by=[*fatal_errors(events), *hangs] if error else [],
        )

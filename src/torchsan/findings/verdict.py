"""The result of a whole run: its findings, problems, changed files and exit status."""

import signal
from dataclasses import dataclass, field
from enum import StrEnum

from torchsan.findings.chart import Chart
from torchsan.findings.coverage import Coverage
from torchsan.findings.finding import Finding, Label
from torchsan.findings.forecast import Forecast
from torchsan.findings.rule import Severity


class Outcome(StrEnum):
    CLEAN = "clean"
    FINDINGS = "findings"
    SCRIPT_FAILED = "script-failed"
    UNSUPPORTED = "unsupported"
    INTERNAL_ERROR = "internal-error"
    NOTHING_OBSERVED = "nothing-observed"
    INTERRUPTED = "interrupted"


@dataclass(frozen=True)
class Problem:
    """Something that kept torchsan from doing its job. Never the user's fault."""

    outcome: Outcome
    message: str
    fix: str
    where: Label | None = None


class FileState(StrEnum):
    """What has become of a rehearsal's change to a file."""

    UNDONE = "undone"
    PREPARED = "prepared"
    """The file is new, and stays because it is from before the first batch or model call."""
    IN_PLACE = "in-place"
    """Nothing was to be undone."""
    CHANGED_BY_OTHERS = "changed-by-others"
    """Another process has written the file since, so it stays as that one left it."""
    NOT_UNDONE = "not-undone"


@dataclass(frozen=True)
class FileChange:
    path: str
    exists: bool
    """When the command ended."""
    original: str | None
    """The copy of what was there before the run, unless that is back in its place."""
    verb: str
    """Created, changed or deleted."""
    state: FileState = FileState.IN_PLACE
    written: str | None = None
    """Where the rehearsal's version has been moved."""
    reason: str | None = None
    """Why it could not be undone, or the rehearsal's version not be kept."""


@dataclass(frozen=True)
class Upload:
    """Something that a rehearsal would have sent, and that was held back."""

    service: str
    what: str


@dataclass
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    files: list[FileChange] = field(default_factory=list)
    uploads: list[Upload] = field(default_factory=list)
    command_status: int | None = None
    has_failed: bool = False
    interrupted_by: int | None = None
    steps: int = 0
    may_have_more_steps: bool = False
    """A process ended without logging its last count."""
    reached_step_limit: bool = False
    run_dir: str | None = None
    charts: list[Chart] = field(default_factory=list)
    forecast: Forecast | None = None
    headline: str | None = None
    """What a clean outcome means, for a command other than `run`."""
    suppressed: list[Finding] = field(default_factory=list)
    coverage: Coverage | None = None
    remarks: list[str] = field(default_factory=list)
    """What else the reader should know about the run."""
    command: str | None = None
    root: str | None = None
    """The repository, from which reports for other machines give their paths."""

    @property
    def outcome(self) -> Outcome:
        if self.interrupted_by is not None:
            return Outcome.INTERRUPTED
        if self.has_finding(Severity.WARNING):
            return Outcome.FINDINGS
        if self.problems:
            return self.problems[0].outcome
        return Outcome.SCRIPT_FAILED if self.has_failed else Outcome.CLEAN

    def exit_status(self, fail_on: Severity | None = Severity.WARNING) -> int:
        if self.interrupted_by is not None:
            return 130 if self.interrupted_by == signal.SIGINT else 143
        if fail_on is not None and self.has_finding(fail_on):
            return 1
        if self.problems:
            return 4
        return 3 if self.has_failed else 0

    def has_finding(self, least: Severity) -> bool:
        return any(finding.severity.weight >= least.weight for finding in self.findings)

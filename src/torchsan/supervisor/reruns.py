"""Run commands in turn, each from the same files."""

from dataclasses import replace

from torchsan.config.errors import UsageError
from torchsan.findings import Upload, Verdict
from torchsan.rehearsal.recovery import CannotRestore, restore
from torchsan.runlog import RunDirectory
from torchsan.stored.files import Unreadable
from torchsan.supervisor.command import supervise
from torchsan.supervisor.spec import RunSpec


class Reruns:
    def __init__(self) -> None:
        self._latest = Verdict()
        self._uploads: list[Upload] = []

    def run(self, spec: RunSpec) -> Verdict:
        """Undo all that the latest run has left, even prepared data and kept files, and then run the command."""
        if self._latest.run_dir is not None:
            try:
                restore(RunDirectory(self._latest.run_dir), with_prepared=True)
            except (CannotRestore, Unreadable) as error:
                raise UsageError(f"cannot give the next run the same files: {error}") from error
        self._latest = supervise(spec)
        self._uploads = list(dict.fromkeys([*self._uploads, *self._latest.uploads]))
        return self._latest

    def with_side_effects(self, verdict: Verdict) -> Verdict:
        """Add what the latest run did to files, and what any run would have uploaded."""
        return replace(verdict, files=self._latest.files, uploads=self._uploads, remarks=self._latest.remarks)

"""Try each finding's edit in turn, and keep those that a rerun proves."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from torchsan.findings import Edit, Finding, Outcome, Verdict
from torchsan.findings.suppression import suppress
from torchsan.supervisor.fix.patch import DoesNotApply, Patch
from torchsan.supervisor.fix.prove import faults_in, identity_after, objection
from torchsan.supervisor.reruns import Reruns
from torchsan.supervisor.spec import RunSpec

MOST_EDITS_FOR_ONE = 4
"""One repair may take several edits, as when two CPU tensors meet each other before they meet the GPU's."""
MOST_RUNS = 100


@dataclass(frozen=True)
class Trial:
    patch: Patch
    verdict: Verdict
    output: Path
    """The file that holds what the command printed."""


class Search:
    """All its runs go on past faults, so that an edit's effect on the rest of the program shows at once."""

    def __init__(self, spec: RunSpec, scratch: Path, say: Callable[[str], None]) -> None:
        self._spec, self._scratch, self._say = spec, scratch, say
        self._reruns, self._runs = Reruns(), 0
        self._refused: dict[tuple[object, ...], str] = {}
        self.first = self.proved = self._run(Patch())
        self.interrupted_by = self.first.verdict.interrupted_by

    def go(self) -> None:
        while self.interrupted_by is None and self._runs < MOST_RUNS:
            faults = faults_in(self.proved.verdict)
            target = next((each for each in faults if each.edits and each.identity not in self._refused), None)
            if target is None:
                break
            self._say(f"trying the edit for {_named(target)}")
            if reason := self._mend(target):
                self._refused[target.identity] = reason
        for finding in faults_in(self.proved.verdict):
            untried = "its edit was not tried" if finding.edits else f"it is yours to decide: {finding.fix}"
            self._say(f"not mended: {_named(finding)}; {self._refused.get(finding.identity, untried)}")

    def as_run_reports(self, trial: Trial) -> Verdict:
        """Return the verdict of `run` on a trial's files. That stops at the first error, so it may take a rerun."""
        has_gone_on = any(finding.raises for finding in (*trial.verdict.findings, *trial.verdict.suppressed))
        if has_gone_on and not self._spec.options.keep_going and self.interrupted_by is None:
            trial = self._run(trial.patch, keep_going=False)
        if trial.verdict.outcome == Outcome.SCRIPT_FAILED:
            sys.stderr.buffer.write(trial.output.read_bytes())
            sys.stderr.buffer.flush()
        interrupted_by = self.interrupted_by or trial.verdict.interrupted_by
        return self._reruns.with_side_effects(replace(trial.verdict, interrupted_by=interrupted_by))

    def _mend(self, target: Finding) -> str | None:
        """Make the target's edit, and those that it calls for. Return why they are not kept, if so."""
        trial, mending, reasons = self.proved, [target], []
        edits: list[list[Edit]] = []
        while len(edits) < len(mending) <= MOST_EDITS_FOR_ONE:
            edits.append(mending[-1].edits)
            try:
                trial = self._run(trial.patch.with_edits(edits[-1]))
            except DoesNotApply as error:
                return str(error)
            if (signal := trial.verdict.interrupted_by) is not None:
                self.interrupted_by = signal
                return "the run with its edit was interrupted"
            if (against := objection(target, self.proved.verdict, trial.verdict, edits)) is None:
                self._accept(trial, mending, edits)
                return None
            reasons.append(against.reason)
            mending += [against.finding] if against.finding and against.finding.edits else []
        return reasons[0]

    def _accept(self, trial: Trial, mended: list[Finding], edits: list[list[Edit]]) -> None:
        known = {finding.identity: finding for finding in self.proved.verdict.findings}
        self._refused = {identity_after(known[key], edits): why for key, why in self._refused.items() if key in known}
        self.proved = trial
        for finding in mended:
            self._say(f"mended {_named(finding)}: {finding.message}")

    def _run(self, patch: Patch, *, keep_going: bool = True) -> Trial:
        self._runs += 1
        (folder := self._scratch / str(self._runs)).mkdir()
        options = self._spec.options._replace(keep_going=keep_going)
        with (folder / "output").open("wb") as output:
            spec = replace(self._spec, options=options, patched=patch.save_copies(folder), output=output)
            verdict = self._reruns.run(replace(spec, outputs=(str(self._scratch),)))
        return Trial(patch, suppress(verdict, options.ignore), folder / "output")


def _named(finding: Finding) -> str:
    label = finding.cause or finding.symptom
    return finding.rule.id + (f" at {os.path.relpath(label.file)}:{label.line}" if label else "")

"""Weigh the evidence of two recordings. What follows from an earlier fault is not reported beside it."""

from collections.abc import Iterator

from torchsan.diff.compare import differences, overview, wrong_results
from torchsan.diff.compare.first_difference import DATA, GIVEN, Difference
from torchsan.diff.compare.scans import Scan, scan
from torchsan.diff.compare.sides import Side, is_same_setup, mismatch, pairs
from torchsan.findings import Finding, Outcome, Problem, Verdict
from torchsan.recordings import Phase


class Comparison:
    def __init__(self, a: Side, b: Side) -> None:
        self._a, self._b = a, b
        wrongs = wrong_results.all_wrong(a, b)
        self._wrongs = [wrong for wrong in wrongs if not wrong.is_shared]
        blamed = {wrong.place.op for wrong in self._wrongs}
        self._shared = sorted({wrong.place.op for wrong in wrongs} - blamed)
        self._scans = _scans(a, b)
        results = [scan.result for scan in self._scans if scan.result and scan.result.place.op not in blamed]
        self._result = min(results, key=lambda result: (result.step, result.position), default=None)
        self._difference = self._earliest_difference(self._scans)
        self._certain = self._earliest_difference(self._scans, may_be_drift=False)
        self._repeated: list[Side] = []
        self._from_itself: tuple[Difference, Side] | None = None
        if is_same_setup(a, b):
            self._repeated = [a, b]
            self._from_itself = (self._certain, a) if self._certain else None

    def wanted_repeat(self) -> tuple[Side, int] | None:
        """Return a side to run again, and for how many steps, to learn whether the program differs from itself."""
        if self._from_itself or self._b in self._repeated:
            return None
        if self._a in self._repeated:
            return (self._b, self._certain.step + 1) if self._certain else None
        if self._difference:
            return self._a, self._difference.step + 1
        unseeded = [moment.step for one in self._a.processes for moment, seed in one.summary.seedings if seed is None]
        return (self._a, max(unseeded) + 1) if unseeded else None

    def add_repeat(self, side: Side, repeat: Side) -> None:
        self._repeated.append(side)
        difference = self._earliest_difference(_scans(side, repeat, is_repeat=True))
        if difference and (difference.is_certain or differences.unseeded_source(difference)):
            self._from_itself = difference, side

    def verdict(self) -> Verdict:
        a, b = self._a, self._b
        manifests = a.recording.manifest, b.recording.manifest
        problems = [*a.problems(), *b.problems()]
        if why := mismatch(a, b):
            fix = "choose settings under which the script starts the same processes"
            problems.append(Problem(Outcome.UNSUPPORTED, f"the sides cannot be compared in full: {why}", fix))
        for side in a, b:
            if side.recording.manifest.interrupted_by:
                message = f"side {side} was interrupted after {side.steps:,} steps, so its recording is not whole"
                problems.append(Problem(Outcome.UNSUPPORTED, message, "record it again, with --steps if it is long"))
        findings = [*wrong_results.findings(self._wrongs), *self._differences()]
        return Verdict(
            findings=findings,
            problems=problems,
            command_status=next((m.status for m in manifests if m.has_failed), manifests[1].status),
            has_failed=any(manifest.has_failed for manifest in manifests),
            steps=min(a.steps, b.steps),
            charts=list(overview.loss_chart(a, b)),
            headline=overview.conclusion(a, b, self._scans, self._shared, findings),
        )

    def _differences(self) -> Iterator[Finding]:
        a, b, difference = self._a, self._b, self._difference
        if self._result:
            yield differences.different_result(a, b, self._result)
        if self._from_itself:
            yield differences.nondeterministic(*self._from_itself)
        elif difference and not self._repeated and differences.unseeded_source(difference):
            yield differences.nondeterministic(difference, None)
        elif self._certain and not self._wrongs:  # A faulty kernel may do harm before it errs.
            yield differences.different_program(a, b, self._certain, is_repeatable=b in self._repeated)
        for process in a.trainers.values():
            if process.summary.seeded_by_us:
                yield differences.seeded_by_us(process, process.summary.seeded_by_us)
                break

    def _earliest_difference(self, scans: list[Scan], *, may_be_drift: bool = True) -> Difference | None:
        """Return the first difference on any rank, unless a wrong op came before. Drift counts only in data."""
        every = (difference for scan in scans for difference in scan.differences)
        counted = (
            difference for difference in every if difference.is_certain or (may_be_drift and difference.kind in DATA)
        )
        difference = min(counted, key=lambda found: found.order, default=None)
        faults = [(wrong.miss.moment.step, wrong.place.phase) for wrong in self._wrongs]
        faults += [(self._result.step, self._result.place.phase)] if self._result else []
        for step, phase in faults if difference else ():
            assert difference
            is_later_in_step = difference.kind in GIVEN and phase not in (Phase.INIT, Phase.DATA)
            if step < difference.step or (step == difference.step and not is_later_in_step):
                return None
        return difference


def _scans(a: Side, b: Side, *, is_repeat: bool = False) -> list[Scan]:
    is_repeat = is_repeat or is_same_setup(a, b)
    is_same_build, have_ended_well = a.builds == b.builds, a.has_ended_well and b.has_ended_well
    return [
        scan(*pair, is_same_build=is_same_build, is_repeat=is_repeat, have_ended_well=have_ended_well)
        for pair in pairs(a, b)
    ]

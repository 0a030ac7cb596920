"""Join the two referees' verdicts: an op is to blame if it is wrong on one side and not on the other."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from torchsan.diff.compare.sides import Side, label
from torchsan.findings import Divergence, Finding
from torchsan.findings.rules import divergence
from torchsan.recordings import Miss, Phase, Place
from torchsan.recordings.reading import Process

CLEARLY_WORSE = 8
GROSS = 100


@dataclass(frozen=True)
class WrongCall:
    side: Side
    other: Side
    process: Process
    miss: Miss

    @property
    def place(self) -> Place:
        return self.process.place(self.miss.moment.place)

    @property
    def is_shared(self) -> bool:
        """Whether the other side errs alike. Then the kernel may be inaccurate, but the sides do not disagree."""
        if self.other.worst(self.place.op) * CLEARLY_WORSE < self.miss.share:
            return False
        # A race on both sides strikes each at moments of its own.
        theirs = [wrong.miss for wrong in _misses(self.other, self.side) if wrong.place.op == self.place.op]
        return self.miss.share < GROSS or any(self._resembles(miss) for miss in theirs)

    def _resembles(self, miss: Miss) -> bool:
        ours = self.miss
        is_same_element = miss.index == ours.index or (miss.is_repeatable and ours.is_repeatable)
        return miss.moment.step == ours.moment.step and is_same_element and miss.share * CLEARLY_WORSE > ours.share


def all_wrong(a: Side, b: Side) -> list[WrongCall]:
    """The wrong calls of both sides, the earliest first."""
    return sorted([*_misses(a, b), *_misses(b, a)], key=lambda wrong: wrong.miss.moment[:2])


def _misses(side: Side, other: Side) -> Iterator[WrongCall]:
    return (WrongCall(side, other, process, miss) for process in side.processes for miss in process.summary.misses)


def findings(wrongs: list[WrongCall]) -> list[Finding]:
    """Make one finding for each faulty kernel, however many lines and ranks call it."""
    by_kernel: dict[tuple[str, str], list[WrongCall]] = {}
    for wrong in wrongs:
        by_kernel.setdefault((wrong.side.name, wrong.place.op), []).append(wrong)
    return [_finding(group) for group in by_kernel.values()]


def _finding(group: list[WrongCall]) -> Finding:
    first = group[0]
    side, miss, place = first.side, first.miss, first.place
    capsules = [(path, wrong.miss.own_values) for wrong in group if (path := wrong.process.capsule(wrong.miss.capsule))]
    capsule, own_values = min(capsules, key=lambda pair: pair[1] != [], default=(None, None))
    marked = f"{'its backward calls' if place.phase is Phase.BACKWARD else 'calls'} `{place.op}`"
    fix = f"avoid `{place.op}` under these settings, and report it to its makers"
    if capsule:
        fix += f" with the capsule, which `torchsan replay {shlex.quote(capsule)}` runs under any setting"
        fix += f"; {whose_values(own_values)}"
    return Finding(
        divergence.WRONG_RESULT,
        f"`{place.op}` is wrong on side {side}, by {times(miss.share)} what rounding explains",
        label(place, marked),
        fix,
        symptom=label(place, marked),
        notes=list(_notes(group, capsule)),
        subject=f"{side.name} {place.op}",
        module=miss.module,
        step=miss.moment.step,
        ranks=sorted({wrong.process.summary.rank for wrong in group if wrong.process.summary.rank is not None}),
        divergence=Divergence(place.op, place.phase.value, side.name, capsule),
    )


def _notes(group: list[WrongCall], capsule: str | None) -> Iterator[str]:
    first = group[0]
    miss, op, other = first.miss, first.place.op, first.other
    yield f"in the {first.place.phase} phase, {evidence(miss)}"
    if later := sum(wrong.miss.repeats for wrong in group) + len(group) - 1:
        lines = len({(wrong.place.file, wrong.place.line) for wrong in group})
        yield f"it is wrong in {later:,} more call{'s' * (later > 1)}" + (f", on {lines} lines" if lines > 1 else "")
    if miss.dtype and not miss.is_repeatable:
        yield "the same inputs gave the right result when tried again, as with a race; the capsule may pass too"
    if not any(place.op == op for process in other.processes for place in process.summary.places):
        yield f"side {other} does not call it directly"
    elif other.worst(op) <= 1:
        yield f"on side {other} it is right to rounding in every call"
    else:
        yield f"on side {other} it is wrong in other calls, by up to {times(other.worst(op))} what rounding explains"
    if first.side.settings.virtual_gpus:
        yield "virtual GPUs compute on the CPU, so this is the CPU's kernel"
    if capsule is None and miss.why_no_capsule:
        yield f"there is no capsule: {miss.why_no_capsule}"


def whose_values(own_values: list[str] | None) -> str:
    """What someone who is about to send a capsule needs to know."""
    if own_values == []:
        return "its values are made up"
    where = f" in {', '.join(f'`{name}`' for name in own_values)}, which the fault needs" if own_values else ""
    return f"it holds real values of your data or weights{where}, so look before you send it"


def evidence(miss: Miss) -> str:
    if not miss.dtype:
        return f"a draw of shape {miss.shape} has {miss.got}, where {miss.expected} is due"
    values = f"{miss.got}, and float64 gives {miss.expected}" if miss.got else miss.error
    values += " for the same inputs"
    if not miss.shape:
        return f"the {miss.dtype} result is {values}"
    count = "1 element" if miss.wrong == 1 else f"{miss.wrong:,} elements"
    verb = "is" if miss.wrong == 1 else "are"
    return f"{count} of the {miss.dtype} {miss.shape} result {verb} wrong: {miss.index} is {values}"


def times(share: float) -> str:
    return "far more than" if not share < 1e9 else f"{share:.1f} times" if share < 10 else f"{share:,.0f} times"

"""The findings for differences that float64 does not settle."""

from torchsan.diff.compare.first_difference import Difference, DifferentResult
from torchsan.diff.compare.sides import Side, label
from torchsan.findings import Divergence, Finding, Label, Rule
from torchsan.findings.rules import divergence
from torchsan.recordings import MarkKind, Moment, Place, Seeding
from torchsan.recordings.reading import Process

DIFFER = {
    MarkKind.FIRST_WEIGHTS: "start from different weights",
    MarkKind.BATCH: "load different batches",
    MarkKind.INPUT: "give the model different inputs",
    MarkKind.OUTPUT: "get different outputs from the model",
    MarkKind.RESULT: "arrive at different results",
    MarkKind.LOSS: "get different losses from the same weights and inputs",
    MarkKind.GRADIENTS: "get different gradients from the same weights and inputs",
    MarkKind.WEIGHTS: "get different weights from one update",
}


def how_they_differ(difference: Difference, name: str = "one side") -> str:
    """Describe a difference, to follow "the two sides". `name` is the side that its process is on."""
    if difference.non_finite:
        return f"do not stay finite alike: {name} gets NaN or Inf in its {difference.non_finite}"
    return f"do not run equally long: {difference.counts}" if difference.counts else DIFFER[difference.kind]


def _first_line(difference: Difference) -> Label | None:
    if difference.non_finite:
        return label(difference.origin, "the first line whose values are not finite")
    return label(
        difference.origin, "runs more often on one side" if difference.counts else "the first line whose values differ"
    )


def different_result(a: Side, b: Side, found: DifferentResult) -> Finding:
    place = found.place
    is_random = place.op in found.process.summary.random_ops
    return _finding(
        divergence.DIFFERENT_RESULT,
        f"`{place.op}` gives different results on sides {a} and {b} for identical inputs",
        "compare each side with a third setting, such as another build of torch",
        place,
        found.step,
        found.process,
        label(place, f"calls `{place.op}`"),
        notes=[
            "both drew from the same state of the generator"
            if is_random
            else "each side agrees with its own float64 kernel, so the fault is in those too",
            found.what,
        ],
    )


def different_program(a: Side, b: Side, difference: Difference, *, is_repeatable: bool) -> Finding:
    repeats = "each side repeats itself" if is_repeatable else "record one side twice to see whether it repeats itself"
    side = a if difference.process in a.processes else b
    return _difference_finding(
        divergence.DIFFERENT_PROGRAM,
        f"sides {a} and {b} {how_they_differ(difference, f'side {side.name}')}",
        "look for what this line, or code before it, does differently under the two settings",
        difference,
        _first_line(difference),
        f"every op up to there is right for its inputs; {repeats}",
    )


def nondeterministic(difference: Difference, side: Side | None) -> Finding:
    """Report that the program differs from itself: in two runs of `side`, or else by an unseeded generator."""
    runs = f"two runs of side {side}" if side else "the two sides"
    cause, fix = (
        _first_line(difference),
        "make what this line reads repeat: seed it, sort it, or fix the order of the threads that write it",
    )
    if seeding := unseeded_source(difference):
        source = difference.process.place(seeding.moment.place)
        lack, fix = _how_to_seed(source.op, seeding)
        cause = label(source, f"`{source.op}` {lack}")
    message = f"the program differs from itself: {runs} {how_they_differ(difference, 'one')}"
    note = "until that is mended, the loss curves say nothing about the settings; each op was still refereed"
    return _difference_finding(divergence.NONDETERMINISTIC, message, fix, difference, cause, note)


def unseeded_source(difference: Difference) -> Seeding | None:
    """The latest line before the difference that gave no seed, or another one in each run."""
    ours, other = difference.process, difference.other
    theirs = {other.place(moment.place).source: seed for moment, seed in other.summary.seedings}
    for seeding in reversed(ours.summary.seedings):
        moment, seed = seeding
        is_loose = seed is None or theirs.get(ours.place(moment.place).source, seed) != seed
        if is_loose and moment[:2] <= (difference.step, difference.position):
            return seeding
    return None


def _how_to_seed(function: str, seeding: Seeding) -> tuple[str, str]:
    if seeding.seed is not None:
        return "gets another seed in each run", "give it a fixed seed"
    if function == "torch.seed":
        return "picks a new seed in each run", "call `torch.manual_seed(0)` instead"
    if function.endswith((".Random", ".default_rng", ".seed")):
        return "is not given a seed", f"give it one, as in `{function}(0)`"
    return "is not seeded", f"call `{function.rpartition('.')[0]}.seed(0)` at the start of the script"


def seeded_by_us(process: Process, moment: Moment) -> Finding:
    place = process.place(moment.place)
    message = "the script does not seed torch, so plain runs differ from each other; these runs shared one seed"
    fix = "call `torch.manual_seed(0)` at the start of the script"
    return _finding(divergence.UNSEEDED, message, fix, place, moment.step, process, label(place, "the first draw"), [])


def _difference_finding(
    rule: Rule, message: str, fix: str, difference: Difference, cause: Label | None, note: str
) -> Finding:
    finding = _finding(rule, message, fix, difference.origin, difference.step, difference.process, cause, [note])
    if (noticed := difference.noticed).file and not (
        cause and (cause.file, cause.line) == (noticed.file, noticed.line)
    ):
        finding.symptom = label(noticed, f"here they differ {difference.what}".strip())
    elif difference.what:
        finding.notes.insert(0, f"they differ {difference.what}")
    return finding


def _finding(
    rule: Rule, message: str, fix: str, place: Place, step: int, process: Process, cause: Label | None, notes: list[str]
) -> Finding:
    ranks = [] if process.summary.rank is None else [process.summary.rank]
    where = Divergence(place.op, place.phase.value, None)
    return Finding(rule, message, cause, fix, symptom=cause, notes=notes, step=step, ranks=ranks, divergence=where)

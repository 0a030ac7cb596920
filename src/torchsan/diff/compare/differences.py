"""The findings for differences that float64 does not settle."""

from torchsan.diff.compare.first_difference import DifferentResult, Parting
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


def how_they_differ(parting: Parting, name: str = "one side") -> str:
    """Words that follow "the two sides". `name` is that of the side that the parting's process is on."""
    if parting.non_finite:
        return f"do not stay finite alike: {name} gets NaN or Inf in its {parting.non_finite}"
    return f"do not run equally long: {parting.counts}" if parting.counts else DIFFER[parting.kind]


def _first_line(parting: Parting) -> Label | None:
    if parting.non_finite:
        return label(parting.origin, "the first line whose values are not finite")
    return label(
        parting.origin, "runs more often on one side" if parting.counts else "the first line whose values differ"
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


def different_program(a: Side, b: Side, parting: Parting, *, is_repeatable: bool) -> Finding:
    repeats = "each side repeats itself" if is_repeatable else "record one side twice to see whether it repeats itself"
    side = a if parting.process in a.processes else b
    return _parted(
        divergence.DIFFERENT_PROGRAM,
        f"sides {a} and {b} {how_they_differ(parting, f'side {side.name}')}",
        "look for what this line, or code before it, does differently under the two settings",
        parting,
        _first_line(parting),
        f"every op up to there is right for its inputs; {repeats}",
    )


def nondeterministic(parting: Parting, side: Side | None) -> Finding:
    """Report that the program differs from itself: in two runs of `side`, or else by an unseeded generator."""
    runs = f"two runs of side {side}" if side else "the two sides"
    cause, fix = (
        _first_line(parting),
        "make what this line reads repeat: seed it, sort it, or fix the order of the threads that write it",
    )
    if seeding := unseeded_source(parting):
        source = parting.process.place(seeding.moment.place)
        lack, fix = _how_to_seed(source.op, seeding)
        cause = label(source, f"`{source.op}` {lack}")
    message = f"the program differs from itself: {runs} {how_they_differ(parting, 'one')}"
    note = "until that is mended, the loss curves say nothing about the settings; each op was still refereed"
    return _parted(divergence.NONDETERMINISTIC, message, fix, parting, cause, note)


def unseeded_source(parting: Parting) -> Seeding | None:
    """The latest line before the parting that gave no seed, or another one in each run."""
    ours, other = parting.process, parting.other
    theirs = {other.place(moment.place).source: seed for moment, seed in other.summary.seedings}
    for seeding in reversed(ours.summary.seedings):
        moment, seed = seeding
        is_loose = seed is None or theirs.get(ours.place(moment.place).source, seed) != seed
        if is_loose and moment[:2] <= (parting.step, parting.position):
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


def _parted(rule: Rule, message: str, fix: str, parting: Parting, cause: Label | None, note: str) -> Finding:
    finding = _finding(rule, message, fix, parting.origin, parting.step, parting.process, cause, [note])
    if (noticed := parting.noticed).file and not (cause and (cause.file, cause.line) == (noticed.file, noticed.line)):
        finding.symptom = label(noticed, f"here they differ {parting.what}".strip())
    elif parting.what:
        finding.notes.insert(0, f"they differ {parting.what}")
    return finding


def _finding(
    rule: Rule, message: str, fix: str, place: Place, step: int, process: Process, cause: Label | None, notes: list[str]
) -> Finding:
    ranks = [] if process.summary.rank is None else [process.summary.rank]
    where = Divergence(place.op, place.phase.value, None)
    return Finding(rule, message, cause, fix, symptom=cause, notes=notes, step=step, ranks=ranks, divergence=where)

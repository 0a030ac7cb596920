"""The two runs, and which process of one goes with which of the other."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from torchsan.config.sides import SideSettings
from torchsan.findings import Label, Outcome, Problem
from torchsan.recordings import Place
from torchsan.recordings.reading import Process, Recording


@dataclass(frozen=True)
class Side:
    name: str
    recording: Recording

    def __str__(self) -> str:
        return f"{self.name} ({self.settings})"

    @property
    def settings(self) -> SideSettings:
        return SideSettings(tuple(self.recording.manifest.settings))

    @property
    def processes(self) -> list[Process]:
        return self.recording.processes

    @property
    def trainers(self) -> dict[tuple[int | None, str, int], Process]:
        """The processes other than DataLoader workers, by rank, name and order of starting."""
        found, seen = {}, Counter[tuple[int | None, str]]()
        for process in self.processes:
            if not process.summary.is_worker:
                key = process.summary.rank, process.summary.name
                found[(*key, seen[key])] = process
                seen[key] += 1
        return found

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for rank, _, _ in self.trainers if rank is not None})

    @property
    def builds(self) -> set[tuple[str, str]]:
        return {(process.summary.torch, process.summary.machine) for process in self.processes}

    @property
    def steps(self) -> int:
        return max((process.summary.steps for process in self.processes), default=0)

    @property
    def has_ended_well(self) -> bool:
        manifest = self.recording.manifest
        return not (manifest.problems or manifest.has_failed or manifest.interrupted_by)

    def worst(self, op: str) -> float:
        return max((process.summary.worst.get(op, 0.0) for process in self.processes), default=0.0)

    def problems(self) -> Iterator[Problem]:
        manifest = self.recording.manifest
        for outcome, message, fix in manifest.problems:
            known = outcome in (Outcome.UNSUPPORTED, Outcome.NOTHING_OBSERVED)
            yield Problem(Outcome(outcome) if known else Outcome.INTERNAL_ERROR, f"on side {self}, {message}", fix)
        if not self.has_ended_well:
            return
        if not any(process.summary.refereed for process in self.processes):
            yield Problem(Outcome.NOTHING_OBSERVED, f"side {self} ran no op", "give the script that does the training")
        elif self.settings.needs_real_gpu and not any(process.summary.has_used_gpu for process in self.processes):
            fix = 'let the script choose `"cuda" if torch.cuda.is_available() else "cpu"`'
            yield Problem(Outcome.NOTHING_OBSERVED, f"side {self} ran no op on the GPU", fix)


def pairs(a: Side, b: Side) -> list[tuple[Process, Process]]:
    others = b.trainers
    return [(process, others[key]) for key, process in a.trainers.items() if key in others]


def is_same_setup(a: Side, b: Side) -> bool:
    one, other = a.recording.manifest, b.recording.manifest
    return (set(one.settings), one.command, a.builds) == (set(other.settings), other.command, b.builds)


def mismatch(a: Side, b: Side) -> str | None:
    """Why the two are not recordings of one program."""
    one, other = a.recording.manifest, b.recording.manifest
    if set(one.scripts.values()) != set(other.scripts.values()) and one.scripts and other.scripts:
        if one.scripts.keys() == other.scripts.keys():
            return f"{', '.join(one.scripts)} was edited between the two"
        return f"one ran {', '.join(one.scripts)} and the other {', '.join(other.scripts)}"
    if one.has_failed or other.has_failed or not (a.trainers and b.trainers):
        return None
    if a.ranks != b.ranks:
        return f"one has the ranks {a.ranks} and the other {b.ranks}"
    if not pairs(a, b) or (_lines(a) and _lines(b) and not _lines(a) & _lines(b)):
        return "they have no line of code in common"
    return None


def _lines(side: Side) -> set[str]:
    return {place.source for process in side.processes for place in process.summary.places if place.source}


def label(place: Place, text: str) -> Label | None:
    return Label(place.file, place.line, text, place.source, place.start, place.end) if place.file else None

"""Write this process's part of a recording."""

import math
import multiprocessing
import os
import threading
import time

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from torchsan.diff.record.op_location import user_site
from torchsan.probe.code.frames import Site
from torchsan.probe.code.source import span_of
from torchsan.recordings import CallPrint, Mark, Moment, Phase, Place, StepPrints, Summary, Update
from torchsan.recordings.recording import FINGERPRINTS, SUMMARY, capsule_path
from torchsan.recordings.records import encode_record

MOST_CALLS_IN_A_STEP = 50_000
MOST_SITES = 50_000
MOST_LOSSES = 1024
MOST_SOURCE = 400
SAVE_SECONDS = 2.0


class RecordingWriter:
    def __init__(self, folder: str, cap: int) -> None:
        self._folder, self._cap = folder, cap
        self.begin()

    def begin(self) -> None:
        """Start an empty recording. A forked child calls this too, and so keeps one of its own."""
        self.summary = Summary("", str(torch.__version__), os.uname().machine, time.time())
        self.summary.non_finite, self.summary.first_read, self.summary.is_cut = {}, None, True
        self.calls: list[CallPrint] = []
        self.marks: list[Mark] = []
        self.is_coarse = self.has_own_draws = False
        self._stem = f"{os.getpid()}-{os.urandom(3).hex()}"
        self._lock = threading.RLock()
        self._numbers: dict[Place, int] = {}
        self._by_site: dict[tuple[str, Phase, int, int], tuple[int, Site | None]] = {}
        self._saved_places, self._saved_at = 0, 0.0
        self._loss_interval = 1

    def place(self, op: str, phase: Phase, site: Site | None) -> int:
        key = (op, phase, id(site.code), site.instruction) if site else (op, phase, 0, 0)
        if known := self._by_site.get(key):
            return known[0]
        place = Place(op, phase)
        if site:
            file, line, source, start, end = span_of(site)
            place = Place(op, phase, file, line, source[:MOST_SOURCE], min(start, MOST_SOURCE), min(end, MOST_SOURCE))
        with self._lock:
            if len(self._by_site) > MOST_SITES:
                self._by_site.clear()
            number = self.number_of(place)
            self._by_site[key] = number, site  # The site keeps the code's id from being reused.
        return number

    def number_of(self, place: Place) -> int:
        with self._lock:
            number = self._numbers.setdefault(place, len(self._numbers))
            if number == len(self.summary.places):
                self.summary.places.append(place)
        return number

    def moment(self, step: int, place: int) -> Moment:
        return Moment(step, len(self.calls), place)

    @property
    def wants_fingerprints(self) -> bool:
        has_room = self.summary.fingerprinted_steps is None and len(self.calls) < MOST_CALLS_IN_A_STEP
        return has_room and get_worker_info() is None

    def add_loss(self, step: int, loss: float | None) -> None:
        losses = self.summary.losses
        if len(losses) == MOST_LOSSES:
            self._loss_interval *= 2
            losses[:] = [point for point in losses if point[0] % self._loss_interval == 0]
        if step % self._loss_interval == 0:
            losses.append((step, loss))

    def check_finite(self, what: str, value: float, step: int, phase: Phase = Phase.FORWARD) -> None:
        """Note the first non-finite value of each kind in the summary, which outlasts the size cap."""
        found = self.summary.non_finite
        if not math.isfinite(value) and found is not None and what not in found:
            found[what] = self.moment(step, self.place(what, phase, user_site()))
            self.save()

    def end_step(self, step: int, update: Update | None = None, *, is_skipped: bool = False) -> None:
        with self._lock:
            prints = StepPrints(step, self.calls, self.marks, self.is_coarse, self.has_own_draws, update, is_skipped)
            self.calls, self.marks = [], []
            if len(self.summary.places) > self._saved_places or time.monotonic() > self._saved_at + SAVE_SECONDS:
                self.save()
            if self.summary.fingerprinted_steps is None and (prints.calls or prints.marks) and not get_worker_info():
                record = encode_record(prints)
                if self.room(share=0.5) < len(record):
                    self.summary.fingerprinted_steps = step
                    # The first step's marks are what agreement rests on, so they are kept whatever the cap.
                    record = encode_record(prints._replace(calls=[])) if step == 0 else b""
                    self.save()
                if record:
                    with open(os.path.join(self._folder, self._stem + FINGERPRINTS), "ab") as file:
                        file.write(record)

    def room(self, *, share: float = 1.0) -> float:
        """The bytes left to all processes together."""
        used = 0
        for folder, _, names in os.walk(self._folder):
            used += sum(_size(os.path.join(folder, name)) for name in names)
        return self._cap * share - used

    def capsule_folder(self, number: int) -> str:
        return capsule_path(self._folder, self._stem, number)

    def save(self) -> None:
        summary = self.summary
        summary.is_worker = get_worker_info() is not None
        # A launcher computes nothing, and each epoch may bring new workers.
        if not summary.places or (summary.is_worker and not (summary.misses and self.room() > 0)):
            return
        summary.name = multiprocessing.current_process().name
        if dist.is_available() and dist.is_initialized():
            summary.rank = dist.get_rank()
        elif summary.rank is None and os.environ.get("RANK", "").isdecimal():
            summary.rank = int(os.environ["RANK"])
        with self._lock:
            path = os.path.join(self._folder, self._stem + SUMMARY)
            self._saved_places, self._saved_at = len(summary.places), time.monotonic()
            with open(f"{path}.new", "wb") as file:
                file.write(encode_record(summary))
            os.replace(f"{path}.new", path)


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:  # Another process has just renamed it.
        return 0

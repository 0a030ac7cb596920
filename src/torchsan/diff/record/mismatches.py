"""Look into a result that seems wrong, and if it is, put it on record with a capsule."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchsan.compat.interception import Unobserved, is_on_real_gpu, observed_again
from torchsan.diff.capsule.capsules import NoCapsule, write_capsule
from torchsan.diff.capsule.made_up import packed
from torchsan.diff.capsule.shrinking import repeated
from torchsan.diff.record import op_hooks
from torchsan.diff.record.writer import RecordingWriter
from torchsan.diff.reference import referee
from torchsan.diff.reference.conditioning import distance
from torchsan.diff.reference.distributions import implausibility
from torchsan.diff.reference.op_call import OpCall, is_inexact, tensors_of, widened
from torchsan.diff.reference.referee import ResultPair, WrongElements
from torchsan.probe.code.scene import Scene
from torchsan.recordings import Miss, Moment

MOST_MISSES = 200
MOST_CAPSULES = 8
MUCH_WORSE = 30
LARGEST_SHARE = 1e30


@dataclass
class KnownMiss:
    miss: Miss
    quick_share: float


class Misses:
    def __init__(self, journal: RecordingWriter, settings: list[str]) -> None:
        self.has_threads = False
        self._journal, self._settings = journal, settings
        self._known: dict[tuple[str, int], KnownMiss] = {}

    def examine(self, outcome: ResultPair, quick_share: float, moment: Moment) -> float:
        """Check a suspect result, and record it if wrong. Return its error, as a multiple of what rounding explains."""
        key = outcome.case.op.packet, moment.place
        if (known := self._known.get(key)) and not quick_share > known.quick_share * MUCH_WORSE:
            known.miss.repeats += quick_share > known.quick_share / MUCH_WORSE
            return 0.0
        ruling = referee.full_check(outcome)
        if ruling.share <= 1:
            return ruling.share
        fault = WrongElements(outcome, ruling)
        again = repeated(fault)
        if again is None and self._may_have_raced(outcome):
            return 0.0
        if again is not None:
            fault = _innermost(again) or fault
        if miss := self._record(fault, moment):
            miss.is_repeatable = again is not None
            self._known[key] = KnownMiss(miss, math.inf if math.isnan(quick_share) else quick_share)
            self._add_capsule(miss, fault)
            self._journal.save()
        return min(ruling.share, LARGEST_SHARE)

    def examine_draw(self, case: OpCall, drawn: list[Tensor], moment: Moment) -> None:
        if not drawn or not (found := implausibility(case, drawn[0])) or found.share <= 1:
            return
        summary, key = self._journal.summary, (case.op.packet, moment.place)
        summary.worst[key[0]] = max(summary.worst.get(key[0], 0.0), found.share)
        if known := self._known.get(key):
            known.miss.repeats += 1
        elif self._has_room_for(key[0]):
            miss = Miss(
                moment,
                "",
                list(drawn[0].shape),
                found.share,
                0,
                [],
                found.got,
                found.expected,
                Scene.here().module_path,
            )
            miss.why_no_capsule = "the op is random"
            summary.misses.append(miss)
            self._known[key] = KnownMiss(miss, math.inf)

    def _has_room_for(self, op: str) -> bool:
        """Whether to record a miss. An op's first always is, so one inaccurate kernel cannot hide a wrong one."""
        summary = self._journal.summary
        return len(summary.misses) < MOST_MISSES or all(summary.places[m.moment.place].op != op for m in summary.misses)

    def _may_have_raced(self, outcome: ResultPair) -> bool:
        """Whether something else may have written to an argument or the result while we were not looking."""
        case = outcome.case
        written = [tensor for name in case.op.written for tensor in tensors_of(case.values.get(name))]
        if any(not is_on_real_gpu(tensor) and (self.has_threads or tensor.is_shared()) for tensor in written):
            return True
        for name in case.values.keys() - {*case.op.written, outcome.wide.large_table}:
            for now, before in zip(tensors_of(case.values[name]), tensors_of(outcome.wide.values[name]), strict=True):
                if distance(widened(now), before).any():
                    return True
        return False

    def _record(self, fault: WrongElements, moment: Moment) -> Miss | None:
        summary, op = self._journal.summary, fault.outcome.case.op.packet
        if not self._has_room_for(op):
            return None
        place = summary.places[moment.place]
        miss = described(fault.outcome.result, fault.outcome.expected, fault.ruling.allowed)
        miss.moment = moment._replace(place=self._journal.number_of(place._replace(op=op)))
        miss.module = Scene.here().module_path
        miss.got = miss.expected = ""  # An element of the result may give the user's data away.
        summary.misses.append(miss)
        summary.worst[op] = max(summary.worst.get(op, 0.0), miss.share)
        self._journal.save()  # Before any further call of a kernel that is known to be faulty.
        return miss

    def _add_capsule(self, miss: Miss, fault: WrongElements) -> None:
        number = sum(other.capsule is not None for other in self._journal.summary.misses)
        try:
            if number >= MOST_CAPSULES:
                raise NoCapsule(f"a process writes at most {MOST_CAPSULES}")
            folder, phase = self._journal.capsule_folder(number), self._journal.summary.places[miss.moment.place].phase
            contents = packed(fault, is_repeatable=miss.is_repeatable)
            write_capsule(folder, contents, phase, miss.moment.step, self._settings, self._journal.room())
        except NoCapsule as refusal:
            miss.why_no_capsule = str(refusal)
        else:
            miss.capsule, miss.own_values = number, contents.own_values


def described(result: Tensor, expected: Tensor, allowed: Tensor) -> Miss:
    got = widened(result)
    shares = (distance(got, expected) / allowed).nan_to_num_(0.0, LARGEST_SHARE)
    index = tuple(int(part) for part in torch.unravel_index(shares.argmax(), shares.shape)) if shares.dim() else ()
    dtype, share = str(result.dtype).removeprefix("torch."), min(float(shares.max()), LARGEST_SHARE)
    return Miss(
        Moment(0, 0, 0),
        dtype,
        list(got.shape),
        share,
        int((shares > 1).sum()),
        list(index),
        _shown(got[index]),
        _shown(expected[index]),
        error=_error(got[index], expected[index]),
    )


def _error(got: Tensor, expected: Tensor) -> str:
    """How an element is wrong, in words that hold neither its value nor the right one."""
    if not is_inexact(got.dtype):
        return "not what the CPU's reference gives"
    if not got.isfinite() or got == 0:
        return f"{_shown(got.abs())}, unlike what float64 gives"
    if expected == 0:
        return "not the 0 that float64 gives"
    return f"{float(f'{100 * float((got - expected).abs() / expected.abs()):.2g}'):g}% off what float64 gives"


def _shown(element: Tensor) -> str:
    value = element.item()
    return f"{value:.7g}" if isinstance(value, float | complex) else str(value)


def _innermost(fault: WrongElements) -> WrongElements | None:
    """Find a wrong op inside the faulty one. Many kernels only call others, as `embedding` calls `index_select`."""
    case, found = fault.outcome.case.as_it_was(fault.outcome.wide), list[WrongElements]()
    if case.op.has_number_for_tensor(case.values):
        return None  # Such a call is dispatched from the top, and would come back to us.

    def judge(inner: OpCall, run: Callable[[], Any]) -> Any:
        if inner.op.draws or found or not referee.has_single_answer(inner):
            return run()
        with Unobserved():
            wide = inner.widened()
        returned = run()
        with Unobserved(), contextlib.suppress(RuntimeError):
            outcomes = referee.outcomes(inner, wide, inner.results(returned), wide.reference())
            found.extend(filter(None, map(referee.fault_in, outcomes)))
        return returned

    def enter(_: OpCall, run: Callable[[], Any]) -> Any:
        with op_hooks.diverted(judge):
            return run()

    with contextlib.suppress(RuntimeError), observed_again(), op_hooks.diverted(enter):
        case.op.run(case.values)
    # Scratch memory inside a kernel may hold anything, so only a fault that repeats by itself counts.
    inner = repeated(found[0]) if found and found[0].outcome.case.op.packet != case.op.packet else None
    return inner and (_innermost(inner) or inner)

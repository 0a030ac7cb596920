"""Referee each op against float64 as the program runs, and keep its fingerprint."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from torchsan.compat.interception import Unobserved, is_on_real_gpu
from torchsan.config.sides import SideSettings
from torchsan.diff.record.fingerprints import digest_of_inputs, fingerprint, readable
from torchsan.diff.record.guard import Guard
from torchsan.diff.record.mismatches import Misses
from torchsan.diff.record.op_location import OpLocator
from torchsan.diff.record.outputs import Outputs
from torchsan.diff.record.shared_random import SharedRandom, converted, draws_unseen, is_standard, standardised
from torchsan.diff.record.updates import Updates
from torchsan.diff.record.writer import RecordingWriter
from torchsan.diff.reference import referee
from torchsan.diff.reference.matmul_check import norm_if_right
from torchsan.diff.reference.op_call import OpCall, widened
from torchsan.diff.reference.tolerance import COARSE
from torchsan.probe.loop import progress
from torchsan.recordings import CallPrint, MarkKind, Phase

FULLY_DIGESTED_STEPS = 2
MOST_DIGESTED = 1 << 22
"""How many input elements are digested in each later step."""
REFUSALS = (RuntimeError, TypeError, ValueError, IndexError)
"""What torch raises for a dtype or an op that has no float64 kernel on the CPU, and for bad arguments."""


class OpRecorder:
    def __init__(self, journal: RecordingWriter, draws: SharedRandom, settings: list[str]) -> None:
        self.journal = journal
        self.where = OpLocator()
        self._draws = draws
        self._misses = Misses(journal, settings)
        self.guard = Guard()
        self.outputs, self.updates = Outputs(journal, self.where, self.guard), Updates()
        self._last_update = 0
        """The place of the latest op in an update."""
        self._digested = 0
        self._has_gpu = SideSettings(tuple(settings)).needs_real_gpu

    def begin_forward(self) -> None:
        if self.where.stage is Phase.OPTIMIZER and not self.where.has_optimizer:  # The script updates by hand.
            self.end_step()
        self.where.stage = Phase.FORWARD

    def end_step(self, place: int | None = None, *, is_skipped: bool = False) -> None:
        """Close the step's record. `place` is the optimizer's `step`, or None if it was skipped or written by hand."""
        journal, step, update = self.journal, self.where.step, None
        with self.guard, Unobserved():
            for weight in readable(self.updates.weights):
                if weight.is_floating_point() and weight.numel():
                    journal.check_finite("weights", referee.extent(widened(weight)), step, Phase.OPTIMIZER)
            if not is_skipped and journal.summary.fingerprinted_steps is None:
                marked = self._last_update if place is None else place
                update = self.updates.finish(marked, len(journal.calls), is_by_hand=place is None)
        self.updates.forget()
        if update or step:  # What training prints on the way, such as a ratio of noise, says less than its updates.
            journal.marks = [mark for mark in journal.marks if mark.kind not in (MarkKind.OUTPUT, MarkKind.RESULT)]
        journal.summary.steps, journal.summary.skipped = step + 1, journal.summary.skipped + is_skipped
        journal.end_step(step, update, is_skipped=is_skipped)
        self._digested = 0
        self.where.step += 1
        self.where.stage = Phase.DATA

    def finish(self) -> None:
        if self.where.stage is Phase.OPTIMIZER and not self.where.has_optimizer:
            self.end_step()
        self.journal.end_step(self.where.step)
        self.journal.summary.is_cut = False
        self.journal.save()

    def observe(self, case: OpCall, run: Callable[[], Any]) -> Any:
        # A graph's capture computes nothing, and a copy to the CPU would end it.
        if self.guard.has_failed or (self._has_gpu and _is_capturing()):
            return run()
        thread = self.where.thread
        was_busy, thread.is_busy = thread.is_busy, True
        try:
            returned = self._run_and_referee(case, run)
            with self.guard, Unobserved():
                self.outputs.follow(case, returned)
                if self.where.stage is Phase.OPTIMIZER and thread.is_main:
                    self.updates.note_call(case, returned)
        finally:
            thread.is_busy = was_busy
        return returned

    def _run_and_referee(self, case: OpCall, run: Callable[[], Any]) -> Any:
        place, wide = 0, None
        with self.guard, Unobserved():
            place = self._locate(case)
            with contextlib.suppress(*REFUSALS):
                wide = None if case.op.draws else case.widened()
        if case.op.draws and not self.guard.has_failed:
            return self._draw(case, run, place)
        returned = run()
        with self.guard, Unobserved():
            if self._has_gpu and case.values.get("non_blocking") and torch.cuda.is_initialized():
                torch.cuda.current_stream().synchronize()
            self._referee(case, wide, returned, place)
        return returned

    def _locate(self, case: OpCall) -> int:
        where = self.where
        if not where.thread.is_main:
            self._misses.has_threads = True
        if where.stage is not Phase.FORWARD and not progress.thread.is_in_model and where.is_forward(case):
            self.begin_forward()
        place = self.journal.place(case.op.packet, *where.locate(case))
        if where.stage is Phase.OPTIMIZER and case.op.adds_to_first:
            self._last_update = place
        return place

    def _referee(self, case: OpCall, wide: OpCall | None, returned: Any, place: int) -> None:
        journal, summary, op = self.journal, self.journal.summary, case.op
        # Other threads call in no fixed order.
        wants_fingerprint = journal.wants_fingerprints and self.where.thread.is_main
        wants_digest = wants_fingerprint and wide is not None and self._can_afford_digest(wide, place)
        if op.is_matmul and wide and not wants_digest and (norm := norm_if_right(case, wide, returned)) is not None:
            summary.refereed += 1
            journal.calls += [CallPrint(place, norm, None, None)] * wants_fingerprint
            return
        if wide is None or (outcomes := self._outcomes(case, wide, returned)) is None:
            summary.unrefereed[op.packet] = summary.unrefereed.get(op.packet, 0) + 1
            return
        summary.refereed += 1
        for outcome in outcomes:
            summary.has_used_gpu = summary.has_used_gpu or is_on_real_gpu(outcome.result)
            journal.is_coarse |= outcome.rounding > COARSE
            if not (share := referee.quick_check(outcome)) <= 1:
                share = self._misses.examine(outcome, share, journal.moment(self.where.step, place))
            if share > summary.worst.get(op.packet, 0.0):
                summary.worst[op.packet] = share
        if wants_fingerprint:
            may_race = op.scatters and not case.values.get("accumulate")
            references = [] if may_race else [outcome.expected for outcome in outcomes]
            journal.calls.append(fingerprint(place, references, digest_of_inputs(wide) if wants_digest else None))

    def _outcomes(self, case: OpCall, wide: OpCall, returned: Any) -> list[referee.ResultPair] | None:
        """Pair each result with its float64 one. Return None if float64 cannot judge the call."""
        if case.op.is_random and draws_unseen(case):
            self.journal.has_own_draws = True
        elif referee.has_single_answer(case):
            with contextlib.suppress(*REFUSALS):
                return list(referee.outcomes(case, wide, case.results(returned), wide.reference()))
        return None

    def _can_afford_digest(self, wide: OpCall, place: int) -> bool:
        """Whether to digest this call's inputs. Doing it always would add half to a large model's cost."""
        if self.where.step < FULLY_DIGESTED_STEPS or self.journal.summary.places[place].phase is Phase.DATA:
            return True
        if self._digested < MOST_DIGESTED:
            self._digested += sum(tensor.numel() for tensor in wide.tensors())
        return self._digested < MOST_DIGESTED

    def _draw(self, case: OpCall, run: Callable[[], Any], place: int) -> Any:
        journal = self.journal
        if progress.thread.is_in_model and not self.where.thread.is_main:
            journal.has_own_draws = True  # DataParallel's replicas draw in no fixed order.
        with Unobserved():
            generator = self._draws.generator_of(case)
            if journal.summary.seeded_by_us is None and self._draws.is_unseeded(generator):
                journal.summary.seeded_by_us = journal.moment(self.where.step, place)
            standard = case if is_standard(case) else standardised(case, generator)
            inputs = digest_of_inputs(standard.widened(), generator.get_state())
            returned = None if standard is case else standard.op.run(standard.values)
        if standard is case:
            returned = run()
        with self.guard, Unobserved():
            drawn = [widened(tensor) for tensor in standard.results(returned) if tensor is not None]
            self._misses.examine_draw(standard, drawn, journal.moment(self.where.step, place))
            if case.op.packet not in journal.summary.random_ops:
                journal.summary.random_ops.append(case.op.packet)
            if journal.wants_fingerprints and self.where.thread.is_main:
                # Another thread may have drawn since we read the generator's state.
                journal.calls.append(fingerprint(place, [] if self._misses.has_threads else drawn, inputs))
        return returned if standard is case else converted(case, standard, returned)


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

"""Each gradient is used, and only once."""

from collections import Counter

from torchsan.checks.check import on
from torchsan.checks.labels import label_at, labels
from torchsan.checks.training import statements
from torchsan.checks.training.books import Book, Books, Pass
from torchsan.checks.training.layers import listed
from torchsan.checks.training.opening import Review
from torchsan.findings import Finding
from torchsan.findings.rules.training import GRADIENTS_DROPPED, GRADIENTS_NOT_CLEARED, NEVER_STEPS
from torchsan.probe import core

PASSES_WITHOUT_STEP = 8
"""A shorter run may have ended before its first step was due."""


@on(Review)
def not_cleared(_: Review) -> Finding | None:
    for book in core.of_episode(Books).all:
        if stale := [weight for weight in book.weights.values() if weight.reuses >= 2]:
            passes = max((update.passes for update in book.updates), key=len)
            own = next(each for each in passes if each.step == passes[-1].step)
            clear = f"{book.name or 'optimizer'}.zero_grad()"
            when, edits = "after each step", statements.add_after(book.stepped, clear)
            if own is not passes[0]:  # Another optimizer's pass comes after the step, and reaches these weights too.
                when, edits = "before this backward pass", statements.add_before(own.stack, clear)
            return Finding(
                GRADIENTS_NOT_CLEARED,
                f"the gradients of {listed([each.name for each in stale])} are never cleared, so update "
                f"{stale[0].reuses + 1} also applies those of the {stale[0].reuses} before it",
                cause=label_at(own.stack, "adds to gradients that have been used"),
                symptom=label_at(book.stepped, "uses them again"),
                fix=f"call `{clear}` {when}" if book.created else "set each `.grad` to None after the update",
                edits=edits if book.name else [],
            )
    return None


@on(Review)
def dropped(review: Review) -> Finding | None:
    """Look for updates that lose the same share of their passes. Another optimizer may yet use the latest ones."""
    shares = Counter(
        (_count_lost(update.passes), len(update.passes), update.cleared, book)
        for book in core.of_episode(Books).all
        for update in book.updates[: None if review.is_last and not review.is_cut_short else -1]
        if update.cleared
    )
    repeated = [share for share, count in shares.items() if share[0] and count >= 2]
    if not repeated:
        return None
    lost, total, cleared, book = max(repeated, key=lambda share: share[0] / share[1])
    removal = statements.remove(cleared)
    addition = statements.add_after(book.stepped, f"{book.name}.zero_grad()") if book.name else []
    return Finding(
        GRADIENTS_DROPPED,
        f"the gradients are cleared before {book.kind} can use them, so no step learns anything"
        if lost == total
        else f"{lost} of {total} micro-batches' gradients are cleared before the step that should use them",
        cause=label_at(cleared, "clears gradients that no step has used"),
        symptom=label_at(book.stepped, "finds no gradient" if lost == total else f"gets only {total - lost}"),
        fix="clear the gradients once for each update, right after the step",
        edits=[*removal, *addition] if removal and addition else [],
    )


@on(Review)
def never_steps(review: Review) -> Finding | None:
    books = core.of_episode(Books).all[1:]
    stepping = [book for book in books if book.steps or book.steps_unseen]
    for book in books:
        passes = [each for each in book.passes if not each.is_excused]
        is_cleared = bool(book.cleared) and all(len(weight.waiting) < len(passes) for weight in book.weights.values())
        has_ended = review.is_last and not review.is_cut_short
        if book in stepping or _is_taken_over(book, stepping) or not (has_ended or (is_cleared and not stepping)):
            continue
        if len(passes) >= (3 if is_cleared else PASSES_WITHOUT_STEP):
            backward = label_at(passes[0].stack, "computes gradients that this optimizer never uses")
            return Finding(
                NEVER_STEPS,
                f"{book.kind} never steps, though {len(passes)} backward passes gave its parameters gradients",
                cause=backward,
                trail=labels(label_at(book.created, "the optimizer")),
                fix="call its `step()` after `backward()`",
            )
    return None


def _count_lost(passes: list[Pass]) -> int:
    """Leave out a second line's pass for hooks, as K-FAC and Grad-CAM make."""
    used = {each.stack for each in passes if each.is_used}
    unused = (each for each in passes if not (each.is_used or each.is_excused))
    return sum(not (each.is_hooked and used and each.stack not in used) for each in unused)


def _is_taken_over(book: Book, stepping: list[Book]) -> bool:
    return any(not book.weights.keys().isdisjoint(other.weights) for other in stepping)

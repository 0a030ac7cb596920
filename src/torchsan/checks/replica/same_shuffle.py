"""Every epoch has the same shuffle."""

import ast
import weakref
from typing import Any

from torch.utils.data import DataLoader, RandomSampler

from torchsan.checks.check import on
from torchsan.checks.edits import before_statement
from torchsan.checks.labels import label, labels
from torchsan.findings import Edit, Finding
from torchsan.findings.rules.replica import SAME_SHUFFLE
from torchsan.probe.code import source
from torchsan.probe.code.frames import Stack, variables_of
from torchsan.probe.code.scene import Scene
from torchsan.probe.distributed import rank
from torchsan.probe.loop.loaders import TrainingPass, creation_of

BEYOND_CHANCE = 8
"""This many samples do not come twice in one order by chance."""


class SameShuffle:
    def __init__(self) -> None:
        self._last: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()

    @on(TrainingPass)
    def repeated(self, this_pass: TrainingPass) -> Finding | None:
        loader = this_pass.loader()
        if rank.current() is None or loader is None or (sampler := _shuffler(loader)) is None:
            return None
        previous, self._last[sampler] = self._last.get(sampler, []), this_pass.first_indices
        shared = min(len(previous), len(this_pass.first_indices))
        if shared < BEYOND_CHANCE or previous[:shared] != this_pass.first_indices[:shared]:
            return None
        cause = label(next(iter(this_pass.stack), None), "starts another pass in the order of the last")
        return Finding(
            SAME_SHUFFLE,
            f"`{type(sampler).__name__}` shuffles every epoch in the same way",
            cause=cause,
            symptom=cause,
            trail=labels(label(next(iter(creation_of(loader)), None), "the loader")),
            fix="call `sampler.set_epoch(epoch)` before each pass"
            if hasattr(sampler, "set_epoch")
            else "seed the generator once, not before each pass",
            edits=_setting_epoch(this_pass.stack, loader, sampler) if hasattr(sampler, "set_epoch") else [],
        )


def _setting_epoch(stack: Stack, loader: "DataLoader[Any]", sampler: Any) -> list[Edit]:
    """Call `set_epoch` before the pass, in the innermost loop around it that counts."""
    scene = Scene.here()
    for site in stack:
        frame, statement = scene.frame_running(site.code), source.enclosing(site, ast.stmt)
        if frame is None or statement is None:
            continue
        counters = (n.target for n in source.nodes_around(site) if isinstance(n, ast.For) and n is not statement)
        epoch = next((ast.unparse(each) for each in counters if type(source.value_of(each, frame)) is int), None)
        values = dict(source.values_in(statement, frame)) | variables_of(frame)
        names = [name for name, value in values.items() if value is sampler]
        names += [f"{name}.sampler" for name, value in values.items() if value is loader and loader.sampler is sampler]
        if epoch and names:
            return before_statement(site, statement, f"{names[0]}.set_epoch({epoch})")
    return []


def _shuffler(loader: "DataLoader[Any]") -> Any:
    candidates = loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    return next((s for s in candidates if isinstance(s, RandomSampler) or getattr(s, "shuffle", None) is True), None)

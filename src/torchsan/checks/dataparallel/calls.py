"""Helpers for the rules about a failed DataParallel call."""

import weakref
from typing import Any

from torchsan.checks.labels import label
from torchsan.findings import Finding, Rule
from torchsan.probe.code.scene import Scene
from torchsan.probe.dataparallel.parallel_call import ParallelCall, Replica
from torchsan.probe.dataparallel.rerun import Rerun, rerun
from torchsan.runlog.secrets import without_secrets

ONE_GPU_WORKS = "the same call works on one GPU, with the arguments whole"
_unsplit: weakref.WeakKeyDictionary[ParallelCall, Rerun] = weakref.WeakKeyDictionary()


def unsplit(call: ParallelCall) -> Rerun:
    """Run the call on one GPU with its arguments whole, at most once."""
    if call not in _unsplit:
        _unsplit[call] = rerun(call, call.arguments)
    return _unsplit[call]


def summary(error: BaseException) -> str:
    return ": ".join([type(error).__name__, *without_secrets(str(error)).strip().splitlines()[:1]])


def at_call(
    rule: Rule, call: ParallelCall, message: str, *, cause: str, fix: str, failed: Replica | None = None, **more: Any
) -> Finding:
    """Build a finding whose cause is the user's call, and whose symptom is in the replica that failed, if one did."""
    found = Finding(rule, message, label(call.site, cause), fix, **more)
    if failed is not None and failed.error is not None:
        scene = Scene.of(failed.error)
        what = f"on cuda:{failed.device}, {summary(failed.error)}"
        found.module = scene.module_path
        if scene.site in (None, call.site):
            found.symptom = label(call.site)
            found.notes.insert(0, what)
        else:
            found.symptom = label(scene.site, what)
    return found

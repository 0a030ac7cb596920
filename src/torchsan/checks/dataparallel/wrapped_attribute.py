"""An attribute of the model is looked up on its wrapper."""

import ast
import re

from torch import nn

from torchsan.checks.check import on
from torchsan.checks.edits import before_attribute
from torchsan.checks.labels import label
from torchsan.findings import Finding
from torchsan.findings.rules.dataparallel import WRAPPED_ATTRIBUTE
from torchsan.probe.code import source
from torchsan.probe.events.faults import Failure

MISSING = re.compile(r"object has no attribute '(\w+)'")


@on(Failure)
def wrapped_attribute(failure: Failure) -> Finding | None:
    missing = MISSING.search(str(failure.error)) if isinstance(failure.error, AttributeError) else None
    wrapper = next(iter(failure.scene.modules), None)
    if missing is None or not isinstance(wrapper, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return None
    if not hasattr(wrapper.module, name := missing[1]):
        return None
    site = failure.scene.site
    lookup = source.enclosing(site, ast.Attribute) if site else None
    # The wrapper's `__getattr__` raised. If the user's line did not call it, the lookup there is on something else.
    is_direct = site in [caller for _, caller in failure.scene.frames[1:2]]
    cause = label(site, f"looked up on `{type(wrapper).__name__}`")
    return Finding(
        WRAPPED_ATTRIBUTE,
        f"`{name}` belongs to `{type(wrapper.module).__name__}`, and its wrapper does not pass it on",
        cause=cause,
        symptom=cause,
        fix="go through `.module`, or keep a name for the model itself",
        edits=before_attribute(site, lookup, ".module")
        if site and is_direct and lookup and lookup.attr == name
        else [],
    )

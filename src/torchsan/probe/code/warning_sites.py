"""Make a warning that would name a line in one of our wrappers name the line that it would without torchsan."""

import sys
import warnings
from collections.abc import Callable
from itertools import dropwhile, pairwise

from torchsan.compat.modes import MODE_DISPATCH_CODE
from torchsan.probe.code.frames import Owner, outward, owner_of
from torchsan.probe.patches import Patches


def install(patches: Patches) -> None:
    patches.wrap(warnings, "_showwarnmsg", _show)


def _show(original: Callable[[warnings.WarningMessage], None], warning: warnings.WarningMessage) -> None:
    if owner_of(warning.filename) is Owner.TORCHSAN:
        named = warning.filename, warning.lineno
        callers = dropwhile(lambda frame: (frame.f_code.co_filename, frame.f_lineno) != named, outward(sys._getframe()))
        for inner, frame in pairwise(callers):
            # A function that hands itself to our mode is on the stack twice.
            if owner_of(frame.f_code.co_filename) is not Owner.TORCHSAN and inner.f_code is not MODE_DISPATCH_CODE:
                warning.filename, warning.lineno = frame.f_code.co_filename, frame.f_lineno
                break
    original(warning)

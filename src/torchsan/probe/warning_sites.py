"""A warning names its caller's line. Where that is one of our wrappers, name the line that it would without us."""

import sys
import warnings
from collections.abc import Callable
from itertools import dropwhile

from torchsan.probe.frames import Owner, outward, owner_of
from torchsan.probe.patches import Patches


def install(patches: Patches) -> None:
    patches.wrap(warnings, "_showwarnmsg", _show)


def _show(original: Callable[[warnings.WarningMessage], None], warning: warnings.WarningMessage) -> None:
    if owner_of(warning.filename) is Owner.TORCHSAN:
        named = warning.filename, warning.lineno
        callers = dropwhile(lambda frame: (frame.f_code.co_filename, frame.f_lineno) != named, outward(sys._getframe()))
        for frame in callers:
            if owner_of(frame.f_code.co_filename) is not Owner.TORCHSAN:
                warning.filename, warning.lineno = frame.f_code.co_filename, frame.f_lineno
                break
    original(warning)

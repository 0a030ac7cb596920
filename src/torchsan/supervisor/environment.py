"""The environment through which the probe reaches every Python process of the command."""

import os
from collections.abc import Mapping
from pathlib import Path

from torchsan.config import OPTIONS_VARIABLE, ProbeOptions
from torchsan.supervisor.gpus import VISIBLE, Gpus
from torchsan.uploads import TRACKERS_OFF

BOOTSTRAP = str(Path(__file__).resolve().parents[1] / "activation" / "bootstrap")


def command_environment(options: ProbeOptions, gpus: Gpus, inherited: Mapping[str, str]) -> dict[str, str]:
    environment = {**inherited, **(TRACKERS_OFF if options.holds_uploads else {})}
    environment[OPTIONS_VARIABLE] = options.encode()
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [BOOTSTRAP, inherited.get("PYTHONPATH")]))
    environment.pop(VISIBLE, None)
    if gpus.visible is not None:
        environment[VISIBLE] = gpus.visible
    return environment

"""Hand the probe on to the processes that this one starts."""

import os
import subprocess
from collections.abc import Callable, Mapping
from multiprocessing.process import BaseProcess
from typing import Any

from torchsan.config import OPTIONS_VARIABLE, ProbeOptions
from torchsan.probe.patches import Patches
from torchsan.supervisor import Gpus
from torchsan.supervisor.environment import BOOTSTRAP, command_environment


def install(patches: Patches, options: ProbeOptions, gpus: Gpus) -> None:
    def with_probe(environment: Mapping[str, str]) -> dict[str, str]:
        """Add the probe's variables to an environment. Tests often clear it, or give a child one of its own."""
        path = environment.get("PYTHONPATH", "")
        if BOOTSTRAP not in path.split(os.pathsep):
            path = os.pathsep.join(filter(None, [BOOTSTRAP, path]))
        return {OPTIONS_VARIABLE: options.encode(), **environment, "PYTHONPATH": path}

    def popen(original: Callable[..., None], /, *args: Any, env: Any = None, **kwargs: Any) -> None:
        original(*args, env=with_probe(os.environ if env is None else env), **kwargs)

    def start(original: Callable[..., None], process: BaseProcess) -> None:
        meanwhile = Patches()
        _set_environment(meanwhile, with_probe(os.environ))
        try:
            original(process)
        finally:
            meanwhile.undo()

    _set_environment(patches, command_environment(options, gpus, os.environ))
    patches.wrap(subprocess.Popen, "__init__", popen)
    patches.wrap(BaseProcess, "start", start)


def _set_environment(patches: Patches, environment: Mapping[str, str]) -> None:
    """Set the environment. Only the differences are undone, so what the user's code sets meanwhile stays."""
    changes = {name: environment.get(name) for name in {*environment, *os.environ}}
    previous = {name: os.environ.get(name) for name, value in changes.items() if value != os.environ.get(name)}
    _set({name: changes[name] for name in previous})
    patches.on_undo(lambda: _set(previous))


def _set(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value

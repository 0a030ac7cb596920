"""Apply a side's settings to a run."""

import os
import sys
from dataclasses import replace

from torchsan.config.sides import SideSettings
from torchsan.findings import Outcome, Problem, Verdict
from torchsan.supervisor.gpus import BrokenDriver
from torchsan.supervisor.spec import RunSpec


class NoGpu(Exception):
    """A side needs a real GPU, and CUDA has none to give."""

    def verdict(self, fix: str) -> Verdict:
        message = f"{self}, and virtual ones say nothing about a GPU's arithmetic"
        return Verdict(problems=[Problem(Outcome.UNSUPPORTED, message, fix)])


def spec_under(spec: RunSpec, settings: SideSettings) -> RunSpec:
    """Give the run that side's Python, variables and GPUs, or raise NoGpu."""
    program, *arguments = spec.command
    if (python := settings.get("python")) and program in (sys.executable, "python", "python3"):
        program = os.path.abspath(python)
    options = spec.options._replace(gpus=None if settings.needs_real_gpu else settings.virtual_gpus)
    environment = settings.applied_to(spec.environment)
    side = replace(spec, command=(program, *arguments), options=options, environment=environment)
    try:
        if settings.needs_real_gpu and not side.gpus.real:
            raise NoGpu("this machine has no real GPU")
    except BrokenDriver as error:
        raise NoGpu(error) from error
    return side

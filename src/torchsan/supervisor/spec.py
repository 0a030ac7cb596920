"""All that is needed to run a command, once or again."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import BinaryIO

from torchsan.config import ProbeOptions
from torchsan.config.user_options import Options
from torchsan.rehearsal.history import Files, History
from torchsan.runlog import RunDirectory
from torchsan.supervisor.gpus import DEFAULT_VIRTUAL_GPUS, Gpus, choose_gpus, gpus_as_they_are


@dataclass(frozen=True)
class RunSpec:
    """What `supervise` runs. For another run, with other GPUs or variables, vary it with `dataclasses.replace`."""

    command: tuple[str, ...]
    options: Options
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ, repr=False)
    recording: str | None = None
    """An encoded `Order`, to record the run instead of checking it."""
    tracing: str | None = None
    """An encoded order to trace its steps, beside the checks."""
    files: Files = field(default_factory=dict)
    """Put in place before the command starts, and undone with what it writes."""
    history: History | None = None
    """Keeps the files as they stand before each change."""
    outputs: tuple[str, ...] = ()
    """Folders in which the processes write for torchsan. A rehearsal leaves them alone."""
    patched: Mapping[str, str] | None = None
    """By the real path of a source file, the copy to run in its place."""
    output: BinaryIO | None = None
    """Takes the command's stdout and stderr, which otherwise are ours."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "environment", MappingProxyType(dict(self.environment)))

    @functools.cached_property
    def gpus(self) -> Gpus:
        """The GPUs that the command gets. May raise BrokenDriver."""
        if self.options.watch_only and self.options.gpus is None:
            return gpus_as_they_are(self.environment)
        if self.options.full_size and self.options.gpus is None:  # Real GPUs are of no use to it.
            return choose_gpus(DEFAULT_VIRTUAL_GPUS, self.environment)
        return choose_gpus(self.options.gpus, self.environment)

    def probe_options(self, run: RunDirectory) -> ProbeOptions:
        shared = {name: value for name, value in self.options._asdict().items() if name in ProbeOptions._fields}
        # Each run is a machine of its own, so one host can rehearse several nodes. The tasks of an `srun` share one.
        machine = self.environment.get("SLURMD_NODENAME") or os.urandom(8).hex()
        return ProbeOptions(**shared, patched=self.patched, tracing=self.tracing)._replace(
            run_dir=run.path, node=run.node, virtual_gpus=self.gpus.virtual, machine=machine, recording=self.recording
        )

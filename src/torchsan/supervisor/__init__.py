"""Start, watch and stop the user's command, and judge its logs. Never imports torch."""

from torchsan.supervisor.command import CannotStart, supervise
from torchsan.supervisor.gpus import BrokenDriver, Gpus, choose_gpus, gpus_as_they_are
from torchsan.supervisor.judge import judge
from torchsan.supervisor.run_dirs import automatic_run_directory

__all__ = [
    "BrokenDriver",
    "CannotStart",
    "Gpus",
    "automatic_run_directory",
    "choose_gpus",
    "gpus_as_they_are",
    "judge",
    "supervise",
]

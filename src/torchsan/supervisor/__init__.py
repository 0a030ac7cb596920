"""Start, watch and stop the user's command, and judge its logs. Never imports torch."""

from torchsan.supervisor.command import supervise
from torchsan.supervisor.gpus import BrokenDriver, Gpus, choose_gpus
from torchsan.supervisor.judge import judge
from torchsan.supervisor.run_dirs import automatic_run_directory
from torchsan.supervisor.spec import RunSpec

__all__ = ["BrokenDriver", "Gpus", "RunSpec", "automatic_run_directory", "choose_gpus", "judge", "supervise"]

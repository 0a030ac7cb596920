"""Log the deaths that torchrun's agent sees. It alone knows a rank's signal, and it may go on to a restart."""

import functools
from types import ModuleType
from typing import Any

from torchsan.runlog import EventWriter, Kind

TORCHRUN_AGENT = "torch.distributed.elastic.agent.server.local_elastic_agent"


def log_deaths(log: EventWriter, agents: ModuleType) -> None:
    if (original := getattr(agents.LocalElasticAgent, "_monitor_workers", None)) is None:
        return

    @functools.wraps(original)
    def monitor(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if failures := getattr(result, "failures", None):
            rank = min(failures, key=lambda rank: failures[rank].timestamp)
            log.write(Kind.RANK_DIED, rank=rank, status=failures[rank].exitcode)
        return result

    agents.LocalElasticAgent._monitor_workers = monitor

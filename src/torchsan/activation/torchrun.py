"""Log the deaths that torchrun's agent sees. Only the agent knows a rank's signal, and it may go on to a restart."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torchsan.imports import AfterImport
from torchsan.probe.core import Probe
from torchsan.runlog import Kind

AGENTS = "torch.distributed.elastic.agent.server.local_elastic_agent"


def install(probe: Probe) -> None:
    def monitor(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if failures := getattr(result, "failures", None):
            rank = min(failures, key=lambda rank: failures[rank].timestamp)
            probe.log.write(Kind.RANK_DIED, rank=rank, status=failures[rank].exitcode)
        return result

    def patch(agents: ModuleType) -> None:
        probe.patches.wrap(agents.LocalElasticAgent, "_monitor_workers", monitor)

    AfterImport({AGENTS: patch}).install()

"""Log the deaths that torchrun's agent sees. Only the agent knows a rank's signal, and it may go on to a restart."""

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torchsan.config import cast
from torchsan.imports import AfterImport
from torchsan.probe.core import Probe
from torchsan.runlog import Kind

AGENTS = "torch.distributed.elastic.agent.server.local_elastic_agent"
LAUNCHER = "torch.distributed.launcher.api"


def install(probe: Probe) -> None:
    def monitor(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if failures := getattr(result, "failures", None):
            rank = min(failures, key=lambda rank: failures[rank].timestamp)
            probe.log.write(Kind.RANK_DIED, rank=rank, status=failures[rank].exitcode)
        return result

    def patch(agents: ModuleType, /) -> None:
        probe.patches.wrap(agents.LocalElasticAgent, "_monitor_workers", monitor)

    def launch_alone(original: Callable[..., Any], config: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Start this node without the others, which a full-size rehearsal plays."""
        if config.max_nodes > 1:
            os.environ[cast.NODES] = str(config.max_nodes)
        config.min_nodes = config.max_nodes = 1
        config.rdzv_backend, config.rdzv_endpoint, config.rdzv_configs = "c10d", "localhost:0", {}
        return original(config, *args, **kwargs)

    actions: dict[str, Callable[[ModuleType], None]] = {AGENTS: patch}
    if probe.options.full_size:
        actions[LAUNCHER] = lambda launcher: probe.patches.wrap(launcher, "launch_agent", launch_alone)
    AfterImport(actions).install()

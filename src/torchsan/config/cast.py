"""Which ranks of a full-size rehearsal are played, and by which processes. Standard library only.

A launcher tells each process its rank in the environment. Those that are not needed end before they import torch.
"""

import atexit
import os
import sys

ROLE = "TORCHSAN_ROLE"
"""In a rank and its children: the directory that it began in, or nothing if no launcher started it."""
SUMMONED = "TORCHSAN_SUMMONED"
NODES = "TORCHSAN_NODES"
"""Set by torchrun's agent, from its own `--nnodes`."""
ALL_PLAYED_UP_TO = 4
_at_start: dict[str, str] = {}


def played(world: int, nodes: int | None) -> list[int]:
    """List the ranks that are played from the start: the first, the second and the last."""
    if not is_launched():  # The script has started this node's ranks itself, as with `mp.spawn`.
        return list(range(world // (nodes or 1)))
    return list(range(world)) if world <= ALL_PLAYED_UP_TO else [0, 1, world - 1]


def take_role(nodes: int | None) -> None:
    """If a launcher has started this process, make it one of the played ranks, or end it."""
    numbers = [os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")]
    is_helper = any("from multiprocessing." in word for word in sys.orig_argv)  # It has its parent's variables.
    if ROLE in os.environ or is_helper or not all(map(str.isdecimal, numbers)):
        return
    _at_start.update(os.environ)
    os.environ[ROLE] = os.getcwd()
    if SUMMONED in os.environ:
        return
    local, size = int(numbers[1]), int(os.environ.get("LOCAL_WORLD_SIZE", numbers[2]))
    nodes = nodes or int(os.environ.get(NODES, 1))
    cast = played(size * nodes, nodes)
    roles = {at: at for at in cast if at < size}
    roles.setdefault(size - 1, cast[-1])
    if local not in roles:
        os._exit(0)
    _at_start.update(WORLD_SIZE=str(size * nodes), LOCAL_WORLD_SIZE=str(size), GROUP_WORLD_SIZE=str(nodes))
    _at_start.update(_as_rank(roles[local]))
    os.environ.update(_at_start)
    for rank in set(cast) - set(roles.values()) if local == 0 else ():
        summon(rank)


def _as_rank(rank: int) -> dict[str, str]:
    node, local = divmod(rank, int(_at_start["LOCAL_WORLD_SIZE"]))
    numbers = {"RANK": rank, "ROLE_RANK": rank, "LOCAL_RANK": local, "GROUP_RANK": node, "NODE_RANK": node}
    return {name: str(number) for name, number in numbers.items()}


def node() -> str:
    """Name the node whose rank this process plays."""
    return os.environ.get("GROUP_RANK", "") if is_launched() else ""


def is_launched() -> bool:
    return bool(_at_start)


def summon(rank: int) -> None:
    """Start this process's command again as another rank. This process waits for it, and fails with it."""
    import subprocess
    import threading

    command, environment = [sys.executable, *sys.orig_argv[1:]], {**_at_start, **_as_rank(rank), SUMMONED: "1"}
    process, parent = subprocess.Popen(command, cwd=os.environ[ROLE], env=environment), os.getpid()

    def follow() -> None:
        if os.getpid() == parent and (status := process.wait()):
            os._exit(status % 256)

    threading.Thread(target=follow, daemon=True).start()
    atexit.register(follow)

"""Observe a process as it joins a job, creates groups, and leaves."""

import functools
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torchsan.config import cast
from torchsan.probe import bus, core
from torchsan.probe.code.frames import USER, Stack, owner_of, user_stack
from torchsan.probe.distributed import rank
from torchsan.probe.distributed.callers import find_callers
from torchsan.probe.distributed.rank import Rank
from torchsan.probe.events.program import Crash, Exit, RankLeaving
from torchsan.probe.patches import Patches
from torchsan.runlog.ranks import Joined, RankWriter

WITHOUT_PEERS = ("fake", "mpi")
"""These backends have no store that the ranks share."""


class _ExitRequest:
    """The latest call of `sys.exit`."""

    stack: Stack = ()
    has_failed = False


def install(patches: Patches, listeners: list[type]) -> None:
    """The listeners cost a little in every step, so a process that never becomes a rank goes without them."""
    attach = functools.cache(lambda: list(map(bus.attach, listeners)))
    patches.wrap(c10d, "_new_process_group_helper", functools.partial(_new_group, attach))
    patches.wrap(dist.ProcessGroup, "split_group", _split)
    for module in dist, c10d:
        patches.wrap(module, "destroy_process_group", _destroy)
    patches.wrap(sys, "exit", _exit)
    request = core.of_probe(_ExitRequest)
    bus.subscribe(Crash, lambda _: _leave((), has_failed=True))
    bus.subscribe(Exit, lambda _: _leave(request.stack, has_failed=request.has_failed))
    bus.subscribe(bus.ListenerFailed, _end_log_if_ours)
    core.current.after_fork.append(lambda: rank.become(None))


def _end_log_if_ours(failed: bus.ListenerFailed) -> None:
    packages = {frame.f_globals.get("__package__") for frame, _ in traceback.walk_tb(failed.error.__traceback__)}
    if (me := rank.current()) is not None and __package__ in packages:
        me.has_gap = True


def _new_group(on_join: Callable[[], object], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    members, name = list(given["global_ranks_in_group"]), str(given["group_name"])
    if not members:
        if given["backend"] in WITHOUT_PEERS:
            return original(*args, **kwargs)
        rank.become(joined := _join(given["store"], given["group_rank"], given["group_size"], given.get("device_id")))
        joined.stack_id(stack := user_stack(), is_running=True)
        joined.pass_landmark("start", stack)
        on_join()
    if (me := rank.current()) is not None:
        group = me.define_group(name, name, members or None)
        if me.number in members and rank.logs_calls():
            # Without a device, NCCL connects at the group's first call.
            has_gloo = "gloo" in str(c10d.BackendConfig(given["backend"]))
            is_blocking = has_gloo or me.is_eager or bool(given.get("device_id"))
            me.issue(group, "new_group", "", is_blocking, find_callers()._replace(role=""))
    return original(*args, **kwargs)


def _split(original: Callable[..., Any], parent: Any, /, ranks: list[int], *args: Any, **kwargs: Any) -> Any:
    """Name a part by its parent, whose members all split it equally often. torch's own name can differ by rank."""
    part, me = original(parent, ranks, *args, **kwargs), rank.current()
    if me is not None and (whole := me.group_id(parent.group_name)) is not None:
        name = me.new_name(f"part of {me.group_name(whole)}")
        if part is not None:
            me.define_group(part.group_name, name, [me.global_rank(whole, each) for each in ranks])
    return part


def _join(store: Any, number: int, world: int, device: object) -> Rank:
    """Start this rank's log. The ranks agree on the job's name in their store, which torchrun keeps across restarts."""
    generation = store.add(f"torchsan/joins/{world}/{number}", 1)
    job = store.compare_set(f"torchsan/job/{world}/{generation}", "", os.urandom(8).hex()).decode()
    options, may_restart = core.current.options, os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    log = RankWriter(options.run)
    played = cast.played(world, options.nodes) if options.full_size else None
    log.write(Joined(job, number, world, may_restart, options.virtual_gpus > 0, rank.logs_calls(), played))
    return Rank(log, number, world, store, is_eager=device is not None)


def _destroy(original: Callable[..., None], group: Any = None) -> None:
    if group is None or group is dist.group.WORLD:
        error = sys.exception()
        # A framework's exit handler is on no way that the script took.
        stack = tuple(site for site in user_stack() if owner_of(site.code.co_filename) is USER)
        _leave(stack, has_failed=error is not None and _is_failure(getattr(error, "code", 1)), is_exit=False)
    original(group)


def _exit(original: Callable[..., None], status: Any = None, /) -> None:
    if rank.current() is not None:
        request = core.of_probe(_ExitRequest)
        request.stack, request.has_failed = user_stack(), _is_failure(status)
    original(status)


def _is_failure(status: Any) -> bool:
    return status not in (None, 0)


def _leave(stack: Stack, *, has_failed: bool, is_exit: bool = True) -> None:
    if (me := rank.current()) is not None:
        bus.publish(RankLeaving())
        rank.become(None)
        me.leave(stack, has_failed=has_failed, is_exit=is_exit)

"""This process as a rank: its log, and the landmarks that it has passed since its last collective."""

import ast
import dis
import functools
import threading
from collections import Counter, deque
from types import FrameType
from typing import Any

from torch import nn

from torchsan.compat.internals import is_in_backward
from torchsan.probe import core
from torchsan.probe.code import source
from torchsan.probe.code.frames import USER, Site, Stack, locals_of, owner_of
from torchsan.probe.distributed.callers import Callers
from torchsan.probe.distributed.conditions import values_in_conditions
from torchsan.probe.loop.constructions import built_at
from torchsan.runlog.marks import outline
from torchsan.runlog.ranks import GroupDefined, Issued, Left, RankWriter, Record, Shared, StackDefined
from torchsan.runlog.secrets import KnownValues, known_values

MOST_LANDMARKS = 48
MOST_KEY_CHARACTERS = 80
FOR_ITER = dis.opmap["FOR_ITER"]


class Rank:
    def __init__(self, log: RankWriter, number: int, world: int, store: Any, *, is_eager: bool) -> None:
        self.number, self.world, self.store = number, world, store
        self.is_eager = is_eager
        """The job was given a `device_id`, so NCCL connects each group as it is made."""
        self.peers: set[tuple[int, int]] = set()
        """The groups and ranks that it has sent to, or received from."""
        self._names: Counter[str] = Counter()
        self.lock = threading.RLock()
        self.group_locks: list[threading.RLock] = []
        """One lock for each group, so that two threads' calls are logged in the order in which they are made."""
        self.batch_position = 0
        self.has_helper_threads = False
        self.has_gap = False
        """A record may be missing, so the log ends here. One with a gap could prove what is not so."""
        self._log = log
        self._stacks: dict[Stack, int] = {}
        self._groups: dict[object, int] = {}
        """By torch's name; and for a group's backend, by the group's number and the backend's name."""
        self._definitions: list[GroupDefined] = []
        self._landmarks: deque[tuple[str, Stack]] = deque(maxlen=MOST_LANDMARKS)
        self._issued = 0
        self._secrets = known_values()

    def write(self, record: Record) -> None:
        with self.lock:
            if not self.has_gap:
                self._log.write(record)

    def stack_id(self, stack: Stack, *, is_running: bool = False) -> int:
        with self.lock:
            if (known := self._stacks.get(stack)) is None:
                known = self._stacks[stack] = len(self._stacks)
                frames = [list(source.span_of(site)) for site in reversed(stack)]
                self.write(StackDefined(known, frames, values_in_conditions() if is_running else None))
            return known

    def define_group(self, key: object, name: str, members: list[int] | None, backend: str = "") -> int:
        with self.lock:
            self._definitions.append(defined := GroupDefined(len(self._definitions), name, members, backend))
            self.group_locks.append(threading.RLock())
            self.write(defined)
            self._groups[key] = defined.id
            return defined.id

    def group_id(self, name: str) -> int | None:
        return self._groups.get(name)

    def backend_id(self, group: int, backend: str) -> int:
        """Return the number under which the calls of one of a group's backends are logged."""
        with self.lock:
            _, name, members, _ = self._definitions[group]
            return self._groups.get((group, backend)) or self.define_group((group, backend), name, members, backend)

    def group_name(self, group: int) -> str:
        return self._definitions[group].name

    def global_rank(self, group: int, rank_in_group: int) -> int:
        members = self._definitions[group].members
        return rank_in_group if members is None else members[rank_in_group]

    def new_name(self, kind: str, stack: Stack = ()) -> str:
        """Name a thing as every rank does, by its line and count, even if some ranks make more of them elsewhere."""
        place = f"{kind}:{stack[0].line if stack else 0}"
        self._names[place] += 1
        return f"{place}:{self._names[place]}"

    def pass_landmark(self, kind: str, stack: Stack) -> None:
        self._landmarks.append((kind, stack))

    def issue(
        self,
        group: int,
        operation: str,
        terms: str,
        is_blocking: bool,
        callers: Callers,
        peer: list[int] | None = None,
        is_queued: bool = False,
    ) -> int:
        """Log a collective, send or recv. Return its number, by which a later wait names it."""
        libraries = callers.libraries()
        counters, key = _loop_variables(libraries, callers.users)
        progress, key = [self.batch_position, *counters], key and _masked_key(key, self._secrets)
        with self.lock:
            stack = self.stack_id(_responsible(libraries, callers.stack()), is_running=True)
            call = group, operation, terms, stack, is_blocking and self.is_alone(), callers.role
            self.write(Issued(*call, core.step_number(), progress, self._take_path(), key, peer, is_queued))
            self._issued += 1
            return self._issued - 1

    def share(self, group: int, topic: str, name: str, values: dict[str, Any], cause: Stack, symptom: Stack) -> None:
        self.write(Shared(group, topic, name, values, self.stack_id(cause), self.stack_id(symptom)))

    def leave(self, stack: Stack, *, has_failed: bool, is_exit: bool) -> None:
        self.write(Left(has_failed, self.stack_id(stack), self._take_path(), is_exit))

    def is_alone(self) -> bool:
        """Whether a wait stops the whole rank. Another thread could yet make the call that ends it."""
        others = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
        self.has_helper_threads |= threading.current_thread() in others and not is_in_backward()
        return not self.has_helper_threads and all(thread.daemon for thread in others)

    def _take_path(self) -> list[list[Any]]:
        if not self._landmarks:
            return []
        landmarks, self._landmarks = self._landmarks, deque(maxlen=MOST_LANDMARKS)
        return [[kind, self.stack_id(stack)] for kind, stack in list(landmarks)]


class Membership:
    rank: Rank | None = None


def logs_calls() -> bool:
    return "collective" not in core.current.options.disable


def current() -> Rank | None:
    """Return this process's rank: None outside a process group, and in a forked child."""
    return core.current.state[Membership].rank


def become(rank: Rank | None) -> None:
    core.current.state[Membership].rank = rank


def _responsible(libraries: list[FrameType], stack: Stack) -> Stack:
    """Trace a framework's call back to the user's hook that asked for it, as by logging a metric that is synced later.

    That hook built a module whose method now makes the call, during the same call of the framework.
    """
    for frame in libraries:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(owner := locals_of(frame).get("self"), nn.Module):
            built, outer = built_at(owner), stack if _is_users(stack) else ()
            if _is_users(built) and len(built) > len(outer) and built[len(built) - len(outer) :] == outer:
                return built
    return stack


def _is_users(stack: Stack) -> bool:
    return bool(stack) and owner_of(stack[0].code.co_filename) is USER


def _loop_variables(libraries: list[FrameType], users: list[FrameType]) -> tuple[list[int], str]:
    """The counters of the user's enclosing loops; and the innermost string of theirs, and of a library's."""
    counters: list[int] = []
    keys: dict[bool, str] = {}
    for is_users, frames in (False, libraries), (True, users):
        for frame in frames:
            names = _loop_targets(Site(frame.f_code, frame.f_lasti))
            for value in map(locals_of(frame).get, names) if names else ():
                if type(value) is int and is_users:
                    counters.append(value)
                elif type(value) is str and value:  # A token that is cut short may not be recognised as a secret.
                    keys.setdefault(is_users, value[: 4 * MOST_KEY_CHARACTERS])
    return counters, ", ".join(dict.fromkeys(keys.values()))


@functools.lru_cache(maxsize=4096)
def _masked_key(key: str, secrets: KnownValues) -> str:
    """Mask the secrets in a loop's key. Ranks are compared by their keys, so a masked one ends in its outline."""
    if (masked := secrets.mask(key)) == key:
        return key[:MOST_KEY_CHARACTERS]
    return f"{masked[:MOST_KEY_CHARACTERS]}#{outline(key).replace(' ', '')}"


@functools.cache
def _loop_targets(site: Site) -> list[str]:
    targets: list[ast.expr] = []
    for node in source.nodes_around(site) if FOR_ITER in site.code.co_code[::2] else ():
        if isinstance(node, ast.FunctionDef):
            break
        targets += [node.target] if isinstance(node, ast.For) else [g.target for g in getattr(node, "generators", ())]
    return [name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)]

"""Each worker, and each epoch, draws its own random numbers.

A pass's first fetch notes the generators that it advanced. Forked workers write that into memory that they share with
the process that trains.
"""

import hashlib
import mmap
import pickle
import random
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, get_worker_info

from torchsan.checks.check import on
from torchsan.checks.labels import label_at
from torchsan.compat.internals import LoaderIterator, MapFetcher
from torchsan.findings import Finding
from torchsan.findings.rules.training import REPEATED_RANDOMNESS
from torchsan.probe import core
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.events.loop import OptimizerCreated
from torchsan.probe.events.program import Seeded
from torchsan.probe.guard import guarded
from torchsan.probe.loop.function_mode import unwatched
from torchsan.probe.loop.loaders import TrainingPass, creation_of
from torchsan.probe.patches import Patches
from torchsan.probe.values import NO_TENSORS, NUMBERS

DIGEST, MOST_PASSES, MOST_PARTS = 16, 8, 256
NOTHING = bytes(DIGEST)


class _Starting:
    """Where the fetchers of the pass that is starting note their draws. Workers 0 and 1 have a slot each."""

    shared: mmap.mmap | None = None


class Streams:
    def __init__(self) -> None:
        self.draws: weakref.WeakKeyDictionary[DataLoader[Any], list[mmap.mmap]] = weakref.WeakKeyDictionary()
        self._earlier: weakref.WeakKeyDictionary[DataLoader[Any], bytes] = weakref.WeakKeyDictionary()
        self._settings: weakref.WeakKeyDictionary[DataLoader[Any], dict[str, Any]] = weakref.WeakKeyDictionary()
        self._seeded: Stack = ()

    @on(Seeded, OptimizerCreated)
    def note_restart(self, event: Seeded | OptimizerCreated) -> None:
        self._seeded = user_stack() if isinstance(event, Seeded) and core.steps_done() else ()
        if isinstance(event, OptimizerCreated):  # Another run may well start from the same seed.
            self._earlier.clear()

    @on(TrainingPass)
    def repeated(self, this_pass: TrainingPass) -> Finding | None:
        loader = this_pass.loader()
        if loader is None or type(loader).__hash__ is None or not 0 < len(self.draws.get(loader, ())) < MOST_PASSES:
            return None
        first, second = self.draws[loader][-1][:DIGEST], self.draws[loader][-1][DIGEST:]
        earlier, self._earlier[loader] = self._earlier.get(loader), first
        if first == NOTHING or first not in (second, earlier):
            return None
        built = label_at(creation_of(loader), "its workers start from one state, or from a fixed seed")
        if first != second and (self._seeded or not loader.num_workers):
            cause = label_at(self._seeded, "starts the generator again") or label_at(this_pass.stack, "repeats them")
            fix = "seed once, before the first epoch"
        else:
            cause, fix = built, "in `worker_init_fn`, seed each generator from `torch.initial_seed()`"
        message = (
            "the DataLoader's workers draw the same random numbers, so their batches get the same augmentation"
            if first == second
            else "the dataset draws the same random numbers in every epoch, so its augmentation repeats"
        )
        return Finding(REPEATED_RANDOMNESS, message, cause, fix)

    @on(TrainingPass)
    def unseen_change(self, this_pass: TrainingPass) -> Finding | None:
        loader = this_pass.loader()
        if loader is None or type(loader).__hash__ is None or not (loader.num_workers and loader.persistent_workers):
            return None
        attributes = getattr(loader.dataset, "__dict__", {})
        now = {name: value for name, value in attributes.items() if type(value) in NUMBERS}
        then = self._settings.setdefault(loader, now)
        for name in (each for each in then if now.get(each, then[each]) != then[each]):
            return Finding(
                REPEATED_RANDOMNESS,
                f"the dataset's `{name}` is now {now[name]}, and the workers go on with {then[name]}",
                cause=label_at(creation_of(loader), "its persistent workers keep their first copy of the dataset"),
                fix="pass `persistent_workers=False`, or keep the value in shared memory",
            )
        return None


def install(patches: Patches) -> None:
    patches.wrap(LoaderIterator, "__init__", _start)
    patches.wrap(MapFetcher, "__init__", _create_fetcher)


def _start(
    original: Callable[..., None], iterator: Any, loader: "DataLoader[Any]", /, *args: Any, **kwargs: Any
) -> None:
    starting, draws = core.of_probe(_Starting), core.of_episode(Streams).draws
    starting.shared = None
    if type(loader).__hash__ is not None and len(passes := draws.setdefault(loader, [])) < MOST_PASSES:
        passes.append(shared := mmap.mmap(-1, 2 * DIGEST))
        starting.shared = shared
    original(iterator, loader, *args, **kwargs)


def _create_fetcher(original: Callable[..., None], fetcher: Any, /, *args: Any, **kwargs: Any) -> None:
    original(fetcher, *args, **kwargs)
    shared, worker = core.of_probe(_Starting).shared, get_worker_info()
    slot, held = DIGEST * (worker.id if worker else 0), weakref.ref(fetcher)

    def fetch(indices: Any) -> Any:
        fetcher: Any = held()
        vars(fetcher).pop("fetch", None)
        return fetcher.fetch(indices)

    def first_fetch(fetch: Callable[[Any], Any], indices: Any) -> Any:
        fetcher: Any = held()
        before = _states_around(fetcher.dataset)
        batch = fetch(indices)
        after = _states_around(fetcher.dataset)
        if shared is not None and (drawn := [pair for pair in zip(before, after, strict=False) if pair[0] != pair[1]]):
            shared[slot : slot + DIGEST] = hashlib.blake2b(b"".join(map(b"".join, drawn)), digest_size=DIGEST).digest()
        return batch

    if shared is not None and slot < len(shared):
        fetcher.fetch = guarded(first_fetch, fetch)


def _states_around(dataset: object) -> list[bytes]:
    """Return the states of the global generators, and of those that the dataset holds or names."""
    numpy_random: Any = sys.modules.get("numpy.random")
    states: list[object] = [random.getstate(), numpy_random and numpy_random.get_state()]
    parts = [torch.default_generator, dataset]
    for part in parts:
        kind = type(part)
        if issubclass(kind, torch.Generator):
            states.append(unwatched(_listed_state, part))
        elif kind is random.Random or (numpy_random and kind in (numpy_random.Generator, numpy_random.RandomState)):
            states.append(part)
        elif len(parts) < MOST_PARTS and kind is list:
            parts += cast(list[object], part)[:8]
        elif len(parts) < MOST_PARTS and not issubclass(kind, type | ModuleType | torch.Tensor):
            method = getattr(kind, "__getitem__", None)
            names, scope = (
                getattr(getattr(method, "__code__", None), "co_names", ()),
                getattr(method, "__globals__", {}),
            )
            held = vars(part).values() if kind.__dictoffset__ else ()
            parts += [each for each in (*held, *map(scope.get, names)) if type(each) not in NO_TENSORS]
    return list(map(pickle.dumps, states))


def _listed_state(generator: Any) -> list[int]:
    return list(generator.get_state().tolist()) if generator.device.type == "cpu" else []

"""Trace a non-finite batch within the process that fetches it, and keep the result until the batch does harm."""

import io
import marshal
import pickle
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from types import CodeType
from typing import Any

from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate, get_worker_info

from torchsan.compat.internals import BATCH_FETCHERS, WORKER_LOOP, TensorBase
from torchsan.numeric import inputs
from torchsan.numeric.measure import bad_places, extent_of, non_finite
from torchsan.numeric.nan.sources import BatchRow, NanSource, Operation, SourceKind
from torchsan.numeric.tape.calls import Tape, Tapes
from torchsan.numeric.tape.recorder import active_recorder
from torchsan.probe import core
from torchsan.probe.code.frames import caller
from torchsan.probe.loop.function_mode import unwatched
from torchsan.probe.patches import Patches
from torchsan.probe.values import tensors_in

MOST_SEARCHES = 16
"""The limit for each field of a batch. Where NaN stands for missing data, every batch has some."""
Signature = tuple[object, ...]
Search = Callable[[Tape, Tensor], NanSource | None]


def source_of_batch(tensor: Tensor) -> NanSource | None:
    """Find a batch's source by its shape and bad elements. A worker's batch is copied, so it has no identity."""
    signature = _signature(tensor)
    return next((source for other, source in reversed(core.of_episode(Batches).recent) if other == signature), None)


def _signature(tensor: Tensor) -> Signature:
    return tuple(tensor.shape), tensor.dtype, bad_places(tensor)


class _BatchWithSources:
    """Carries a batch and its NaN sources from a worker. It unpickles as the batch itself."""

    def __init__(self, batch: Any, sources: list[tuple[Signature, NanSource]]) -> None:
        self._batch, self._sources = batch, io.BytesIO()
        pickler = pickle.Pickler(self._sources)
        pickler.dispatch_table = {CodeType: lambda code: (marshal.loads, (marshal.dumps(code),))}
        pickler.dump(sources)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self._batch, self._sources.getvalue())


def _unpack(batch: Any, sources: bytes) -> Any:
    core.of_episode(Batches).recent.extend(pickle.loads(sources))
    return batch


class Batches:
    search: Search
    """Set by the watch."""

    def __init__(self) -> None:
        self.recent: deque[tuple[Signature, NanSource]] = deque(maxlen=256)
        self._tapes = core.of_episode(Tapes)
        self._searches: Counter[int] = Counter()

    def fetch(self, original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        if self._tapes.obstacle:
            return original(fetcher, indices)
        inputs.clear_recent_errors()
        number = fetcher._torchsan_count = getattr(fetcher, "_torchsan_count", -1) + 1
        episode, worker = core.current.episode, get_worker_info()
        if (worker or not (episode.pace or episode.calls_to_tell)) and _only_gathers(fetcher, indices):
            batch = unwatched(original, fetcher, indices)
            if not unwatched(non_finite, unwatched(_on_host, batch)):
                return batch
        tape = Tape()
        batch, frame = _taped(tape, original, fetcher, indices), caller()
        if frame is None or frame.f_code.co_name != WORKER_LOOP:
            worker = None
        number = number * worker.num_workers + worker.id if worker else number
        sources = unwatched(self._trace, tape, batch, number, indices)
        if sources and worker:
            return _BatchWithSources(batch, sources)
        self.recent.extend(sources)
        return batch

    def _trace(self, tape: Tape, batch: Any, number: int, indices: Any) -> list[tuple[Signature, NanSource]]:
        sources = []
        for tensor in non_finite(on_host := _on_host(batch)):
            field = next(position for position, each in enumerate(on_host) if each is tensor)
            self._searches[field] += 1
            source = self.search(tape, tensor) if self._searches[field] <= MOST_SEARCHES else None
            if source is None:
                source = NanSource(SourceKind.DATA, Operation("", "", None), extent_of(tensor))
                source.numpy_error = inputs.numpy_error_behind(tensor, source.made)
            place = bad_places(tensor)[0]
            is_batched = isinstance(indices, list) and tensor.shape[:1] == (len(indices),)
            index = indices[place[0]] if is_batched else indices
            row = BatchRow(number, place[0] if is_batched else None, index if isinstance(index, int | str) else None)
            sources.append((_signature(tensor), replace(source, batch=row, tensor=None, mask=None)))
        return sources


def _taped(tape: Tape, fetch: Callable[..., Any], *args: Any) -> Any:
    if (recorder := active_recorder()) is None:
        return fetch(*args)
    tapes, recorder.tapes = recorder.tapes, Tapes(tape)
    try:
        return fetch(*args)
    finally:
        recorder.tapes = tapes


def _on_host(batch: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(batch) if TensorBase.is_cpu.__get__(tensor)]


def _only_gathers(fetcher: Any, indices: Any) -> bool:
    """Whether the fetch runs only torch's code, and changes nothing. Then it needs no tape, as it can be repeated."""
    dataset = fetcher.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    parts = dataset.tensors if type(dataset) is TensorDataset else [dataset]
    return type(indices) is list and fetcher.collate_fn is default_collate and set(map(type, parts)) == {Tensor}


def install(patches: Patches) -> None:
    for fetcher in BATCH_FETCHERS:
        patches.wrap(fetcher, "fetch", lambda *args: core.of_episode(Batches).fetch(*args))

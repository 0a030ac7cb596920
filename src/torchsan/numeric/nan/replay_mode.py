"""The replay's dispatch mode: follow each non-finite value from its source, and keep real memory unwritten."""

import bisect
import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchsan.compat.internals import number_of_node, schema_of_overload, tree_leaves, tree_map
from torchsan.compat.modes import TorchDispatchMode, next_node_number, running_node
from torchsan.numeric.measure import Extent, bad_places, extent_of, is_finite
from torchsan.numeric.nan.sources import NanSource, Operation, SourceKind
from torchsan.probe.tensors.origins import origin_of, set_origin, storage_of, storages_of

OVERWRITE_SELF = ("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_")
Tainted = list[tuple[Extent, NanSource]]


class CannotReplay(Exception):
    pass


class ReplayMode(TorchDispatchMode):
    def __init__(self, locate: Callable[[str, Any], Operation], *, poisons_empty: bool) -> None:
        """`locate` describes an operator, given its name and frame. `poisons_empty` fills new memory with NaN."""
        super().__init__()
        self.latest: NanSource | None = None
        self.has_seen_empty = self.is_in_hook = False
        self.received: list[tuple[str, Tensor]] = []
        """The results of the collectives that are to come."""
        self.writes = WeakIdKeyDictionary()
        """For each storage, the operations that have changed it in place."""
        self._locate = locate
        self._empty_value = math.nan if poisons_empty else 0.0
        self._sources = WeakIdKeyDictionary()
        self._own = WeakIdKeyDictionary()
        self._real: dict[int, Tensor] = {}
        self._node_numbers: list[int] = []
        self._forward: list[Operation] = []

    def stands_for(self, stand_in: Tensor, real: Tensor, *, is_copy: bool) -> None:
        storage = _memory(stand_in)
        self._real.setdefault(id(storage), real)
        if is_copy:
            self._own[storage] = True

    def source_of(self, tensor: Tensor) -> NanSource | None:
        storage = _memory(tensor)
        source: NanSource | None = None if storage is None else self._sources.get(storage)
        return source

    def blame(self, tensor: Tensor, source: NanSource) -> None:
        if (storage := _memory(tensor)) is not None:
            self._sources[storage] = source

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if any(map(is_distributed, types)):
            return NotImplemented  # It comes back as operators on this rank's shards.
        if "c10d" in operator.namespace or operator.namespace in ("_dtensor", "symm_mem"):
            return self._as_received(name, operator.namespace, args)
        if operator.is_view and name != "lift_fresh":
            return operator(*args, **kwargs)
        schema = schema_of_overload(operator)
        given = {**dict(zip((each.name for each in schema.arguments), args, strict=False)), **kwargs}
        statistics = _statistics_to_update(name, given)
        unread = {*statistics, *(each.name for each in schema.arguments if each.is_out)}
        unread |= {"self"} if name in OVERWRITE_SELF or name.endswith("_like") or name.startswith("new_") else set()
        leaves = tree_leaves([value for key, value in given.items() if key not in unread])
        inputs = [(leaf, extent_of(leaf)) for leaf in leaves if isinstance(leaf, Tensor)]
        numbers = [leaf for leaf in leaves if type(leaf) is float or (type(leaf) is int and name in TAKES_INTEGERS)]
        operation = replace(self._locate(name, sys._getframe(1)), operands=(*(e for _, e in inputs), *numbers))
        if operation.library is not None:
            origins = (origin_of(tensor) for tensor, _ in inputs if not tensor.is_floating_point())
            operation = replace(operation, indices=next((each.made[0] for each in origins if each.made), None))
        node, forward = None if self.is_in_hook else running_node(), operation
        if node is not None:
            forward = self._forward_of(node, operation)
        tainted = [(e, self._source_of_input(tensor, e, forward)) for tensor, e in inputs if not e.is_finite]

        redirected = self._redirect_writes(schema, given, statistics)
        values = list(given.values())
        result = operator(*values[: len(args)], **{key: given[key] for key in kwargs})

        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if not schema.is_mutable:
            self._own.update({storage: True for output in outputs if (storage := _memory(output)) is not None})
        elif not outputs:
            outputs = [leaf for leaf in tree_leaves(values[0]) if isinstance(leaf, Tensor)]
        for output in outputs if schema.is_mutable else ():
            self.writes.setdefault(_memory(output), []).append(operation)
        if "empty" in name:
            return self._fill_empty(result, operation)
        extents = [
            (tensor, extent_of(written)) for tensor, written in (*zip(outputs, outputs, strict=True), *redirected)
        ]
        operation = replace(operation, result=extents[0][1] if extents else None)
        if node is None:
            forward = operation
            self._node_numbers.append(next_node_number())
            self._forward.append(operation)
        for position, (tensor, made) in enumerate(extents):
            if not made.is_finite:
                if name.startswith("_foreach") and node is None:  # Only one tensor of each list takes part.
                    own = [extent for _, extent in inputs[position % len(outputs) :: len(outputs)]]
                    forward = operation = replace(operation, operands=(*own, *numbers))
                self.latest = _inherited_source(tainted, made)
                if self.latest is None:
                    self.latest = _new_source(forward, operation, made, tainted, numbers)
                    self.latest.kind = SourceKind.HOOK if self.is_in_hook else self.latest.kind
                self.blame(tensor, self.latest)
                if node is not None and self.latest.derivative is None:
                    self.latest.derivative, self.latest.leaked_by = operation, forward
        if node is None and outputs and outputs[0].is_floating_point() and extents[0][1].is_finite:
            for _, source in tainted:
                source.masked_by = source.masked_by or operation
        return result

    def _as_received(self, name: str, namespace: str, args: Any) -> Tensor:
        """Return what a functional collective returned in the step itself. No other rank takes part in a replay."""
        if namespace == "_c10d_functional" and name in ("wait_tensor", "_wrap_tensor_autograd"):
            return args[0]  # type: ignore[no-any-return]
        alike = (at for at, (other, _) in enumerate(self.received) if name.startswith(other[:8]))
        if namespace == "c10d" or not isinstance(args[0], Tensor) or (position := next(alike, None)) is None:
            raise CannotReplay("a collective cannot be replayed on one rank")
        received = self.received.pop(position)[1]
        self._own[_memory(result := received.detach().clone())] = True
        set_origin(result, origin_of(args[0]).derived)
        if not (made := extent_of(received)).is_finite:
            own = None if is_finite(args[0]) else self.source_of(args[0])
            self.blame(result, own or self._source_of_input(received, made, self._locate(name, sys._getframe(1))))
        return result

    def _source_of_input(self, tensor: Tensor, extent: Extent, reader: Operation) -> NanSource:
        if (source := self.source_of(tensor)) is None:
            real = self._real.get(id(_memory(tensor)))
            is_outside = real is not None or _memory(tensor) not in self._own
            source = NanSource(
                SourceKind.OUTSIDE if is_outside else SourceKind.WRITTEN, reader, extent, place=bad_places(tensor)[0]
            )
            source.tensor = tensor if real is None else real
            self.blame(tensor, source)
        return source

    def _forward_of(self, node: Any, inner: Operation) -> Operation:
        """Find a node's forward operation. A node is numbered before its operator runs, or for a view's write after."""
        position = bisect.bisect_right(self._node_numbers, number_of_node(node)) - ("CopySlices" in node.name())
        return self._forward[min(position, len(self._forward) - 1)] if self._forward else inner

    def _redirect_writes(
        self, schema: Any, given: dict[str, Any], statistics: list[str]
    ) -> list[tuple[Tensor, Tensor]]:
        """Replace the real tensors that the operator would write to. Return each with its replacement."""
        redirected = []

        def spare(make: Callable[[Tensor], Tensor], tensor: Any) -> Any:
            if not isinstance(tensor, Tensor) or (make is Tensor.clone and _memory(tensor) in self._own):
                return tensor
            redirected.append((tensor, make(tensor)))
            return redirected[-1][1]

        for argument in schema.arguments:
            if argument.name in statistics:  # The real ones may be poisoned by now.
                given[argument.name] = spare(torch.ones_like, given[argument.name])
            elif argument.alias_info and argument.alias_info.is_write and argument.name in given:
                given[argument.name] = tree_map(lambda leaf: spare(Tensor.clone, leaf), given[argument.name])
        return redirected

    def _fill_empty(self, result: Any, operation: Operation) -> Any:
        if isinstance(result, Tensor) and result.is_floating_point() and result.layout is torch.strided:
            self.has_seen_empty = True
            result.fill_(self._empty_value)
            if math.isnan(self._empty_value):
                self.blame(result, NanSource(SourceKind.UNINITIALISED, operation, extent_of(result)))
        return result


TAKES_INTEGERS = ("div", "div_", "pow", "pow_", "mul", "mul_", "remainder", "fmod")


def is_distributed(kind: type) -> bool:
    """Whether this class of tensors is DTensor, or the one for a collective's result."""
    return kind.__module__.startswith("torch.distributed.")


def earliest(sources: Iterable[NanSource]) -> NanSource | None:
    """Return the earliest source. Uninitialised memory comes last, because most of it is overwritten."""
    return min(sources, key=lambda source: (source.kind is SourceKind.UNINITIALISED, source.order), default=None)


def _inherited_source(tainted: Tainted, made: Extent) -> NanSource | None:
    """Return the input's source that a non-finite result goes back to. A mask is not one if it has turned into NaN."""
    carriers = [source for extent, source in tainted if extent.has_nan and made.has_nan]
    infinite = [source for extent, source in tainted if extent.infinities]
    accidents = [source for source in infinite if not source.is_mask]
    return earliest(carriers or accidents or ([] if made.has_nan else infinite))


def _new_source(
    forward: Operation, operation: Operation, made: Extent, tainted: Tainted, numbers: list[float]
) -> NanSource:
    mask = earliest(source for _, source in tainted)
    if operation is not forward:
        return NanSource(SourceKind.BACKWARD, forward, made, derivative=operation, mask=mask)
    is_written = any(map(math.isnan if made.has_nan else math.isinf, numbers))
    return NanSource(SourceKind.WRITTEN if is_written else SourceKind.FORWARD, operation, made, mask=mask)


def _statistics_to_update(name: str, given: dict[str, Any]) -> list[str]:
    """Name the running statistics that a norm in training only writes. Its schema does not say so."""
    is_training = given.get("training", given.get("train", given.get("update", "_no_" not in name)))
    return [key for key in given if key.startswith("running_")] if is_training and "norm" in name else []


def _memory(tensor: Tensor) -> Any:
    storage = storage_of(tensor)
    return next(storages_of(tensor), tensor) if storage is None else storage

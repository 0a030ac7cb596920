"""Publish what each operator reads and writes."""

import functools
from typing import Any

from torchsan.compat.dispatcher import INNER, PYTHON, Kernel, KeySet, Operator, excluded
from torchsan.probe import bus
from torchsan.probe.core import of_probe
from torchsan.probe.events.gpu import OperatorRan
from torchsan.probe.operators import Operators
from torchsan.probe.tensors.origins import CPU
from torchsan.probe.values import tensors_among
from torchsan.virtual.machine import streams
from torchsan.virtual.operands import OperatorCall, index_of

ITEM = "aten::_local_scalar_dense"
"""It reads a value, but creates no tensor, and so has no kernel of ours."""


def _run(operator: Operator, beneath: Kernel, keys: KeySet, /, *args: Any, **kwargs: Any) -> Any:
    result = beneath(keys, *args, **kwargs)
    if bus.is_heard(OperatorRan) and not keys.has(PYTHON):  # A subclass is seen through the operators that it calls.
        with excluded(INNER):
            bus.publish(_event_of(OperatorCall(operator, keys, args, kwargs), result))
    return result


def _event_of(call: OperatorCall, result: Any) -> OperatorRan:
    operands = call.operands()
    reads = [operand.tensor for operand in operands if not (operand.is_written and operand.is_keyword_only)]
    writes = [operand.tensor for operand in operands if operand.is_written]
    created = [tensor for tensor in tensors_among((result,)) if all(tensor is not each for each in writes)]
    gpu = next((index for index in map(index_of, (*writes, *created, *reads)) if index != CPU), None)
    stream = None if gpu is None else streams.current_id(gpu)
    return OperatorRan(call.operator.name, call.arguments(), reads, writes, created, stream)


def install() -> None:
    operators = of_probe(Operators)
    operators.listen([*operators.kernels, ITEM], lambda name, kernel: functools.partial(_run, Operator(name), kernel))

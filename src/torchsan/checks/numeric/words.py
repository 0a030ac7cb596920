"""Format the numbers, ranges and symptoms in a numeric finding."""

import math

from torchsan.numeric.events import Harm, NonFinite
from torchsan.numeric.measure import Extent
from torchsan.numeric.nan.sources import Operation


def number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def dtype_of(extent: Extent) -> str:
    return str(extent.dtype).removeprefix("torch.")


def kind_of(extent: Extent) -> str:
    """Return "NaN", "inf" or "-inf"."""
    return "NaN" if extent.has_nan or not extent.infinities else str(extent.infinities[-1])


def range_of(operand: Extent | float) -> str:
    """Describe an operand, as in "float32 [8, 4] from -1.2 to 3 with -inf"."""
    if not isinstance(operand, Extent):
        return number(operand)
    text = f"{dtype_of(operand)} {list(operand.shape)}"
    if not math.isnan(operand.low):
        ends = number(operand.low), number(operand.high)
        text += f" = {ends[0]}" if operand.low == operand.high else f" from {ends[0]} to {ends[1]}"
    others = [*map(str, operand.infinities), *["NaN"] * operand.has_nan]
    return f"{text} with {' and '.join(others)}" if others else text


def inputs_of(operation: Operation) -> str:
    return "; ".join(map(range_of, operation.operands[:4])) or "none"


def called(operation: Operation) -> str:
    """Name an operation as the script does, and add the operator where that says more."""
    function, operator = operation.function.strip("_"), operation.name.strip("_")
    is_same = operator[:4] in function.lower()
    return f"`{function}`" if is_same else f"`{function}` (its `{operator}`)"


def harm_of(found: NonFinite) -> str:
    victim = f"`{found.victim}`" if found.victim else None
    return {
        Harm.LOSS: "the loss is not finite here",
        Harm.GRADIENT: f"the loss is finite, but the gradient of {victim or 'a parameter'} is not",
        Harm.BUFFER: f"{victim or 'a buffer'} is non-finite from here on, even if the step is skipped",
        Harm.WEIGHT: "a parameter is non-finite here",
        Harm.EVALUATION: "this loss is not finite",
        Harm.STALLED: "step after step is non-finite and skipped, so nothing is learned",
        Harm.STOPPED: "it is first noticed here",
    }[found.harm]

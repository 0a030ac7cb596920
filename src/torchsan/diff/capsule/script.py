"""The script in a capsule, for people who have no torchsan. torchsan itself never runs it."""

import math
from typing import Any

from torchsan.recordings import Capsule
from torchsan.recordings.capsule import ALLOWED, ATTEMPTS, EXPECTED, SECONDS, TENSORS

SETUP = {
    "threads": "torch.set_num_threads({})",
    "mkldnn": "torch.backends.mkldnn.enabled = False",
    "tf32": "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = {}",
    "flush-denormal": "torch.set_flush_denormal(True)",
}
TEMPLATE = '''\
"""aten::{op} gave a wrong result for these inputs in torch {version}. Needs only torch and safetensors.

The expected result is the op's own in float64 on the CPU. The allowed error is what rounding explains.
{origin}
"""

import time
from pathlib import Path

import torch
from safetensors.torch import load_file

{setup}stored = load_file(Path(__file__).with_name({tensors!r}))
expected, allowed = stored[{expected!r}], stored[{allowed!r}]


def tensor(name, shape, strides, device):
    return stored[name].to(device, copy=True).as_strided(shape, strides)


deadline = time.monotonic() + {seconds}
for attempt in range({attempts}):  # A race may not strike every time.
    arguments = {{
{arguments}
    }}
    returned = torch.ops.aten.{op}(**arguments)
    result = {result}.cpu().to(expected.dtype)
    error = (result - expected).abs() if result.is_floating_point() or result.is_complex() else result != expected
    wrong = ~(error <= allowed) & allowed.isfinite()
    if wrong.any():
        print(f"{{wrong.sum()}} of {{wrong.numel()}} elements are wrong, first at {{wrong.nonzero()[0].tolist()}}")
        print(f"got      {{result[wrong][:5].tolist()}}\\nexpected {{expected[wrong][:5].tolist()}}")
        raise SystemExit(1)
    if time.monotonic() > deadline:
        break
print(f"right to rounding in {{attempt + 1}} attempts, in torch {{torch.__version__}}")
'''


def script_for(capsule: Capsule, result: str) -> str:
    def source(value: Any) -> str:
        match value:
            case list():
                return f"[{', '.join(map(source, value))}]"
            case {"tensor": name}:
                layout = capsule.layouts[name]
                return f"tensor({name!r}, {layout.shape}, {layout.strides}, {'cuda' if layout.is_on_gpu else 'cpu'!r})"
            case {"torch": name}:
                return f"torch.device({name!r})" if name in ("cpu", "cuda") else f"torch.{name}"
            case float() if not math.isfinite(value):
                return f"float('{value}')"
        return repr(value)

    own = capsule.own_values
    words = (word.partition("=") for word in capsule.settings)
    setup = [SETUP[name].format(text if text.isdecimal() else text == "on") for name, _, text in words if name in SETUP]
    return TEMPLATE.format(
        op=capsule.op,
        origin=f"Values from a real run are in: {', '.join(own)}." if own else "The inputs are made up.",
        version=capsule.torch,
        setup="".join(f"{line}\n" for line in setup),
        tensors=TENSORS,
        expected=EXPECTED,
        allowed=ALLOWED,
        seconds=SECONDS,
        attempts=ATTEMPTS,
        arguments="\n".join(f"        {name!r}: {source(value)}," for name, value in capsule.arguments.items()),
        result=result,
    )

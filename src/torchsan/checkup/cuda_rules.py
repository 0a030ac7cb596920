"""Run the table of what CUDA allows and refuses, on whichever GPU this process has."""

import copy
import tomllib
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention.bias import causal_lower_right

PLACES = {"on_gpu": "cuda:0", "on_cpu": "cpu"}


class CudaRule(NamedTuple):
    code: str
    kind: str
    """The result's device, or the class of the error."""
    detail: str = ""
    """The result's dtype, or a part of the error's text."""

    def try_out(self) -> tuple[bool, str]:
        """Return whether the GPU follows the rule, and what it does."""
        try:
            result = evaluate(self.code)
        except Exception as error:
            kind = "RuntimeError" if isinstance(error, RuntimeError) else type(error).__name__
            return kind == self.kind and self.detail in str(error), f"{kind}: {error}"
        kind, dtype = str(result.device), str(getattr(result, "dtype", "storage"))
        return kind == self.kind and self.detail in ("", dtype), f"{kind}, {dtype}"


def cuda_rules() -> list[CudaRule]:
    table = tomllib.loads(resources.files(__package__).joinpath("cuda_rules.toml").read_text(encoding="utf-8"))
    rules = [CudaRule(code, device) for name, device in PLACES.items() for code in table.pop(name)]
    return rules + [CudaRule(code, kind, detail) for kind, rows in table.items() for code, detail in rows.items()]


def evaluate(code: str) -> Any:
    """Run a row's statements, which have "; " between them, and return the value of the last."""
    names: dict[str, Any] = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "np": np, "copy": copy}
    names |= {"causal_lower_right": causal_lower_right, "bf16": lambda f: torch.autocast("cuda", torch.bfloat16)(f)()}
    names |= {"c": torch.rand(3, 3), "g": torch.rand(3, 3, device="cuda"), "scalar": torch.tensor(2.0)}
    names |= {"ci": torch.tensor([0, 2]), "gi": torch.tensor([0, 2], device="cuda")}
    *setup, last = code.split("; ")
    exec("\n".join(setup), names)
    return eval(last, names)

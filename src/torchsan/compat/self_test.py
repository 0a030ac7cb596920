"""Prove that this torch behaves as the virtual GPUs assume. A missing name fails loudly by itself; these would not."""

from typing import Any

import torch

from torchsan.compat import dispatcher
from torchsan.compat.sources import autocast_lists

OLDEST = (2, 11)


class IncompatibleTorch(Exception):
    pass


def run_self_test() -> None:
    if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST:
        raise IncompatibleTorch(f"it is older than {OLDEST[0]}.{OLDEST[1]}")
    for test in _keys_see_operators, _storages_keep_attributes, _autocast_lists_are_shipped:
        if not test():
            raise IncompatibleTorch(f"it fails the self-test `{test.__name__.lstrip('_')}`")


def _keys_see_operators() -> bool:
    seen = []
    negate = dispatcher.Operator("aten::neg")

    def kernel_on(key: dispatcher.Key) -> dispatcher.Kernel:
        def kernel(keys: dispatcher.KeySet, tensor: torch.Tensor) -> Any:
            result = negate.redispatch(keys & dispatcher.keys_below(key), tensor)
            seen.append(result.requires_grad)
            return result

        return kernel

    registrations = dispatcher.Registrations()
    registrations.pass_through_by_default()
    try:
        for key in dispatcher.INNER, dispatcher.OUTER:
            registrations.add(negate.name, key, kernel_on(key))
            dispatcher.include(key, True)
        with torch.enable_grad():
            torch.ones(1, device="cpu", requires_grad=True).neg()
    finally:
        for key in dispatcher.INNER, dispatcher.OUTER:
            dispatcher.include(key, False)
        registrations.close()
    return seen == [False, True]  # Autograd lies between the two.


def _storages_keep_attributes() -> bool:
    tensor = torch.ones(2, device="cpu")
    vars(tensor.untyped_storage())["mark"] = True
    return hasattr(tensor[1:].untyped_storage(), "mark")


def _autocast_lists_are_shipped() -> bool:
    return "aten::mm" in autocast_lists().get("LOWER_PRECISION_FP", ())

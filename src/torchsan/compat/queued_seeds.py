"""Seeds that were set before CUDA started. torch keeps the latest as calls to make once it does."""

from collections.abc import Callable

import torch


def queued_seeds() -> list[Callable[[], object]]:
    return [entry[0] for entry in torch.cuda._lazy_seed_tracker.get_calls() if entry]

"""Notice when Accelerate drives a sampler. It shards every loader that it prepares, and tells the sampler nothing."""

import inspect


def is_sharding() -> bool:
    return _is_called_by("BatchSamplerShard.") or is_dispatching()


def is_dispatching() -> bool:
    """Rank 0 alone then reads the loader, for all."""
    return _is_called_by("DataLoaderDispatcher.")


def is_starting_a_pass() -> bool:
    """It then sets the epoch to its own count of passes, which starts from 0 again in a resumed job."""
    return _is_called_by("DataLoaderShard.__iter__", "DataLoaderDispatcher.__iter__")


def _is_called_by(*methods: str) -> bool:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "accelerate.data_loader" and frame.f_code.co_qualname.startswith(methods):
            return True
        frame = frame.f_back
    return False

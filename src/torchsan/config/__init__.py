"""A run's options, and their way into the processes that it watches."""

from torchsan.config.options import OPTIONS_VARIABLE, ProbeOptions

__all__ = ["OPTIONS_VARIABLE", "ProbeOptions"]

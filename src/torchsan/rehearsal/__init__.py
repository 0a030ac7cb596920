"""A rehearsal reaches the checkpoint code with toy weights, and must destroy nothing."""

from torchsan.rehearsal.guard import FileGuard

__all__ = ["FileGuard"]

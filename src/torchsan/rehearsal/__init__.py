"""A rehearsal reaches the checkpoint code with toy weights, and must destroy nothing."""

from torchsan.rehearsal.guard import FileGuard
from torchsan.rehearsal.trackers import TRACKERS_OFF

__all__ = ["TRACKERS_OFF", "FileGuard"]

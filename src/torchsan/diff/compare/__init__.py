"""From two recordings to a verdict. Needs no torch."""

from torchsan.diff.compare.comparison import Comparison
from torchsan.diff.compare.sides import Side, mismatch

__all__ = ["Comparison", "Side", "mismatch"]

"""Safe ways to do what often goes wrong in training code. They need only torch, and no `torchsan run`."""

from torchsan.remedies._agreement import agree
from torchsan.remedies._constraints import InRange, MaxNorm, NonNegative
from torchsan.remedies._margin_loss import multilabel_margin_loss
from torchsan.remedies._sampler import RebalancedSampler
from torchsan.remedies._skipper import SampleSkipper

__all__ = [
    "InRange",
    "MaxNorm",
    "NonNegative",
    "RebalancedSampler",
    "SampleSkipper",
    "agree",
    "multilabel_margin_loss",
]

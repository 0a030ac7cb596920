"""CPU time of the sampler on many samples, and time and memory of the multi-label loss on many labels."""

import resource
import sys
import time

import torch
import torch.nn.functional as F

from torchsan.remedies import RebalancedSampler, multilabel_margin_loss

SAMPLES, CLASSES, RANKS = 10_000_000, 1000, 8
BATCH, LABELS, LISTED = 256, 10_000, 100


def timed(function):
    start = time.process_time()
    return function(), time.process_time() - start


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def loss():
    scores = torch.randn(BATCH, LABELS, requires_grad=True)
    target = F.pad(torch.randint(LABELS, (BATCH, LISTED)), (0, LABELS - LISTED), value=-1)
    before = peak_mib()
    _, ours = timed(lambda: multilabel_margin_loss(scores, target).backward())
    growth = peak_mib() - before
    _, theirs = timed(lambda: F.multilabel_margin_loss(scores, target).backward())
    print(f"loss of {BATCH} x {LABELS:,} scores: {ours:.2f} s and {growth:.0f} MiB; torch's kernel: {theirs:.2f} s")


def sampler():
    labels = torch.randint(CLASSES, (SAMPLES,))
    made, building = timed(lambda: RebalancedSampler(labels, keep_rates={0: 0.25}, num_replicas=RANKS, rank=0))
    _, reading = timed(lambda: sum(1 for _ in made))
    print(f"sampler of {SAMPLES:,} samples on {RANKS} ranks: {building:.1f} s to build, {reading:.1f} s per epoch")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    loss()  # First, while the peak is its own.
    sampler()

"""The formats of recordings and capsules. Reading either executes nothing, and needs no torch."""

from torchsan.recordings.capsule import Capsule, Replayed, TensorLayout
from torchsan.recordings.files import Unreadable
from torchsan.recordings.recording import Manifest, Order, Process, Recording
from torchsan.recordings.records import (
    Call,
    Mark,
    MarkKind,
    Miss,
    Moment,
    Part,
    Phase,
    Place,
    Seeding,
    StepPrints,
    Summary,
    Update,
)

__all__ = [
    "Call",
    "Capsule",
    "Manifest",
    "Mark",
    "MarkKind",
    "Miss",
    "Moment",
    "Order",
    "Part",
    "Phase",
    "Place",
    "Process",
    "Recording",
    "Replayed",
    "Seeding",
    "StepPrints",
    "Summary",
    "TensorLayout",
    "Unreadable",
    "Update",
]

"""The formats of recordings and capsules. Reading either executes nothing, and needs no torch."""

from torchsan.recordings.capsule import Capsule, Replayed, TensorLayout
from torchsan.recordings.recording import Manifest, Order
from torchsan.recordings.records import (
    CallPrint,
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
    "CallPrint",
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
    "Replayed",
    "Seeding",
    "StepPrints",
    "Summary",
    "TensorLayout",
    "Update",
]

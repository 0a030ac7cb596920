"""What the ranks did on their way to a hang, and where they parted."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Moment:
    kind: str
    """`landmark`, `collective`, `gap` for calls left out, or the rank's last state: `waiting`, `left`, `busy`."""
    text: str
    place: str = ""


@dataclass(frozen=True)
class Lane:
    """Ranks that went the same way."""

    ranks: list[int]
    moments: list[Moment]


@dataclass(frozen=True)
class Timeline:
    shared: list[Moment]
    """What all ranks did, up to the point where they parted."""
    lanes: list[Lane]

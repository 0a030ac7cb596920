"""One activation can watch many unrelated programs, such as the tests of a suite."""

from dataclasses import dataclass


@dataclass
class NewEpisode:
    """Whatever reports a fault only once should now be ready to report it again."""

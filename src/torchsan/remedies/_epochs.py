"""Decide which epoch each pass over a sampler draws, and where in it the pass starts."""

from dataclasses import dataclass


@dataclass
class Pass:
    """One pass over the sampler. Positions count all ranks' samples, so a job can resume on another number of ranks."""

    epoch: int
    start: int
    position: int


class Epochs:
    """Gives each pass that begins the next epoch, unless `choose` or `resume` has named another."""

    def __init__(self) -> None:
        self.upcoming = 0
        self.last = Pass(0, 0, 0)
        """The pass that began last, or the one that was loaded."""
        self._chosen_at: int | None = None
        """Its position when `choose` was last called, if that was since then."""
        self._has_begun = False
        self._rest: Pass | None = None
        self._number = -1
        """What `choose` was last given."""
        self._offset = 0
        """From those numbers to epochs."""

    def begin(self) -> Pass:
        if self._rest is not None and self._rest.epoch != self.upcoming:
            self._rest = None
        start = self._rest.position if self._rest else 0
        self.last = Pass(self.upcoming, start, start)
        self.upcoming += 1
        self._chosen_at, self._has_begun = None, True
        return self.last

    def end(self) -> None:
        """Note that a pass has run to its end, so that nothing is left of a loaded one."""
        self._rest = None

    def resume(self, epoch: int, position: int, is_at_end: bool) -> None:
        self.last = self._rest = Pass(epoch, position, position)
        self.upcoming = epoch + is_at_end
        self._chosen_at, self._has_begun = None, False

    def choose(self, number: int) -> None:
        """Take a number from `set_epoch`, which is an epoch or only a count of the passes in this process."""
        counts_on = number == self._number + 1
        if self._rest is not None and not self._has_begun:
            # A loop that counts from 0 again must not undo a loaded state.
            self._offset = self.upcoming - number if number < self._rest.epoch else 0
        elif (
            counts_on and self._chosen_at not in (None, self.last.position) and number + self._offset == self.last.epoch
        ):
            # Lightning starts its workers before it names the first epoch, so that pass may have drawn this one.
            self._offset += 1
        self.upcoming, self._number, self._chosen_at = number + self._offset, number, self.last.position

    def point_to_resume(self) -> Pass:
        """The last pass, or the start of the epoch that was chosen since."""
        has_moved_on = self._chosen_at == self.last.position and self.upcoming != self.last.epoch
        return Pass(self.upcoming, 0, 0) if has_moved_on else self.last

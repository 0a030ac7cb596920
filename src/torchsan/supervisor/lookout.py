"""Watch the ranks' logs while the command runs."""

from collections.abc import Callable
from dataclasses import asdict

from torchsan.events import EventWriter, Kind, RunDirectory
from torchsan.findings import Finding, Outcome, Problem
from torchsan.supervisor.ranks import RankWatch

CATCH_UP_SECONDS = 0.25
"""At a time, so that signals are still passed on."""


class Lookout:
    def __init__(
        self, run: RunDirectory, log: EventWriter, tell: Callable[[Finding], None], *, tells_faults: bool
    ) -> None:
        self.ranks = RankWatch([run])
        self._log = log
        self._tell = tell
        self._tells_faults = tells_faults
        self._logged: set[object] = set()

    def sees_fault(self) -> bool:
        try:
            self.ranks.catch_up(CATCH_UP_SECONDS)
            faults, stalls = self.ranks.faults(), self.ranks.new_stalls()
        except Exception as error:  # The command must not lose its supervisor.
            self.ranks = RankWatch([])
            message = f"comparing the ranks' logs failed, and is now off: {error!r}"
            self._log.write(Kind.PROBLEM, **asdict(Problem(Outcome.INTERNAL_ERROR, message, "please report this")))
            return False
        for finding in *faults, *stalls:
            if finding.identity not in self._logged:
                # Logged, because its cause is worked out from source files that may change.
                self._logged.add(finding.identity)
                self._log.write(Kind.FINDING, finding=finding.to_record())
                if self._tells_faults or finding in stalls:
                    self._tell(finding)
        return bool(faults)

"""What a test's episodes mean for its result, given its `torchsan` markers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torchsan.config import values
from torchsan.findings import Finding, Verdict
from torchsan.findings.suppression import suppress
from torchsan.integrations.watcher import Conclusion


@dataclass
class Expectations:
    """The rule ids and families that a test's markers expect or ignore."""

    expect: list[str] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, markers: Iterable[Any]) -> Self:
        self = cls()
        for marker in markers:
            if marker.args or not marker.kwargs.keys() <= vars(self).keys():
                raise ValueError('it takes only `expect` and `ignore`, as in `expect="device/mixed-operands"`')
            for key, names in marker.kwargs.items():
                vars(self)[key] += values.rules([names] if isinstance(names, str) else names)
        return self

    def remaining(self, episodes: Sequence[Conclusion], ignored: Sequence[str]) -> Verdict:
        """Return the last episode's verdict, with the unexpected findings and the problems of all the episodes."""
        findings = [
            finding
            for episode in episodes
            for finding in episode.verdict.findings
            if not self._is_expected(finding) and not _was_provoked(finding, episode)
        ]
        problems = [problem for episode in episodes for problem in episode.verdict.problems]
        return suppress(replace(episodes[-1].verdict, findings=findings, problems=problems), [*ignored, *self.ignore])

    def unmet(self, episodes: Sequence[Conclusion]) -> list[str]:
        seen = [finding for episode in episodes for finding in (*episode.verdict.findings, *episode.raised)]
        return [name for name in self.expect if not any(name in _names(finding) for finding in seen)]

    def excuse(self, episode: Conclusion) -> bool:
        """Whether the test's error is just an expected fault, doing what it does on real GPUs."""
        return bool(episode.ended_by) and all(map(self._is_expected, episode.ended_by))

    def _is_expected(self, finding: Finding) -> bool:
        return not _names(finding).isdisjoint(self.expect)


def _was_provoked(finding: Finding, episode: Conclusion) -> bool:
    """Whether the test caught the finding's error and passed, as with `pytest.raises`."""
    return not episode.verdict.has_failed and any(finding.identity == other.identity for other in episode.raised)


def _names(finding: Finding) -> set[str]:
    return {finding.rule.id, finding.rule.family}

"""A test session under torchsan. Each test is an episode, with its fixtures' set-up; its teardown is another."""

import getpass
import os
import tempfile
import unittest
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

import pytest

from torchsan.config.user_options import Options
from torchsan.findings import Outcome, Severity, Verdict
from torchsan.integrations.expectations import Expectations
from torchsan.integrations.rendering import as_text
from torchsan.integrations.watcher import Conclusion, Watcher
from torchsan.report.files import file_line
from torchsan.report.text import counted, printable, short_path
from torchsan.supervisor import Gpus

IMPORTED = pytest.StashKey[Conclusion]()
"""What importing a file gave. Its first test answers for that, so that the others still run."""
SEEN = pytest.StashKey[list[Conclusion]]()
SKIPS = (pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest)


class Session:
    def __init__(self, config: pytest.Config, gpus: Gpus, settings: Options) -> None:
        self._gpus, self._settings = gpus, settings
        self._watcher: Watcher | None = Watcher(gpus, settings, _scratch_folders(config))
        config.add_cleanup(self._watcher.close)
        self._verdict: Verdict | None = None
        """The verdict for the report that is being made."""
        self._is_in_test = False
        """Whether a test's body is running. A report that is made then is a subtest's."""
        self._traces: list[str] = []
        """The overwritten files and held uploads that no report carries yet."""
        self._tests: set[str] = set()
        self._remarks: dict[str, list[str]] = {}
        self._tally: Counter[str] = Counter()

    def pytest_report_header(self) -> str:
        return f"torchsan: running on {self._gpus}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if self._watcher and session.config.pluginmanager.has_plugin("dsession"):
            self._watcher.close()  # xdist's workers each watch themselves.
            self._watcher = None

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if self._watcher:
            call = getattr(report, "call", None)
            episode = self._watcher.conclude(_error_of(call) if call else None)
            self._traces += _traces(episode.verdict)
            if report.failed:
                _attach(report, Expectations().remaining([episode], self._settings.ignore))
            elif episode.verdict.findings or episode.verdict.problems:
                collector.stash[IMPORTED] = episode
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        try:
            Expectations.of(item.iter_markers("torchsan"))
        except ValueError as error:
            raise pytest.fail.Exception(f"the `torchsan` marker is wrong: {error}", pytrace=False) from None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        self._is_in_test = True
        try:
            return (yield)
        finally:
            self._is_in_test = False

    @pytest.hookimpl(specname="pytest_runtest_makereport")
    def pytest_settle_result(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        """Set the test's result: after unittest's error is filled in, and before the report, so `xfail` applies."""
        if self._watcher is None or (call.when == "setup" and call.excinfo is None):
            return
        error = _error_of(call)
        episode = self._watcher.conclude(error)
        self._traces += _traces(episode.verdict)
        if call.excinfo is not None and error is None:
            return
        try:
            expectations = Expectations.of(item.iter_markers("torchsan"))
        except ValueError:
            return
        episodes = [*_take_imports(item), episode]
        seen = item.stash[SEEN] = [*item.stash.get(SEEN, []), *episodes]
        verdict = self._verdict = expectations.remaining(episodes, self._settings.ignore)
        unsupported = [problem for problem in verdict.problems if problem.outcome == Outcome.UNSUPPORTED]
        if error is not None and call.when != "setup" and expectations.excuse(episode):
            call.excinfo = error = None
        if self._fails(verdict):
            if error is None:
                _raise_in(call, pytest.fail.Exception(as_text(verdict), pytrace=False))
                self._verdict = replace(verdict, has_failed=False)
        elif unsupported and call.when != "teardown":
            reason = f"unsupported by torchsan: {unsupported[0].message}"
            _raise_in(call, pytest.skip.Exception(reason, _use_item_location=True))
        elif error is None and call.when == "call" and not self._is_in_test and (unmet := expectations.unmet(seen)):
            text = f"torchsan: expected a finding of {', '.join(unmet)}, but there was none"
            _raise_in(call, pytest.fail.Exception(text, pytrace=False))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        verdict, self._verdict = self._verdict, None
        if verdict is not None:
            if verdict.has_failed:
                _attach(report, verdict)
            # Plain data, which xdist carries to its controller.
            report.torchsan = {"remarks": list(_remarks(verdict)), "tally": _tally(verdict)}
        report.torchsan_traces, self._traces = self._traces, []
        if report.when == "teardown" and SEEN in item.stash:
            del item.stash[SEEN]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._remarks.setdefault(report.nodeid, []).extend(getattr(report, "torchsan_traces", ()))
        if (carried := getattr(report, "torchsan", None)) is not None:
            if report.when == "call" and not report.skipped:
                self._tests.add(report.nodeid)
            self._tally.update(carried["tally"])
            self._remarks.setdefault(report.nodeid, []).extend(carried["remarks"])

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("torchsan")
        for test, remarks in self._remarks.items():
            for line in [test, *(f"  {remark}" for remark in dict.fromkeys(remarks))] if remarks else ():
                terminalreporter.line(printable(line))
        for trace in self._traces:
            terminalreporter.line(printable(trace))
        steps, suppressed = self._tally["steps"], self._tally["suppressed"]
        found = ", ".join(counted(self._tally[kind], kind) for kind in reversed(Severity) if self._tally[kind])
        parts = [
            f"{counted(len(self._tests), 'test')} watched on {self._gpus}, with {counted(steps, 'optimizer step')}",
            found or "no finding",
            f"{suppressed} suppressed" if suppressed else "",
            f"{self._tally['unchecked']} not checked in full" if self._tally["unchecked"] else "",
        ]
        terminalreporter.line("; ".join(filter(None, parts)))

    def _fails(self, verdict: Verdict) -> bool:
        return self._settings.fail_on != "never" and verdict.exit_status(Severity(self._settings.fail_on)) == 1


def _scratch_folders(config: pytest.Config) -> list[str]:
    """Where pytest clears and overwrites files of its own."""
    root = os.environ.get("PYTEST_DEBUG_TEMPROOT") or tempfile.gettempdir()
    temporary = getattr(config.known_args_namespace, "basetemp", None) or f"{root}/pytest-of-{getpass.getuser()}"
    return [str(temporary), str(config.rootpath / ".pytest_cache")]


def _error_of(call: pytest.CallInfo[Any]) -> BaseException | None:
    return None if call.excinfo is None or call.excinfo.errisinstance(SKIPS) else call.excinfo.value


def _raise_in(call: pytest.CallInfo[None], outcome: BaseException) -> None:
    try:
        raise outcome
    except BaseException:
        call.excinfo = pytest.ExceptionInfo.from_current()


def _take_imports(item: pytest.Item) -> Sequence[Conclusion]:
    episodes = []
    for node in item.listchain():
        if IMPORTED in node.stash:
            episodes.append(node.stash[IMPORTED])
            del node.stash[IMPORTED]
    return episodes


def _attach(report: Any, verdict: Verdict) -> None:
    if verdict.findings or verdict.problems:
        if hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("torchsan", as_text(verdict))
        else:
            report.sections.append(("torchsan", as_text(verdict)))


def _remarks(verdict: Verdict) -> Iterator[str]:
    for finding in verdict.findings:
        label = finding.cause or finding.symptom
        place = f"{short_path(label.file)}:{label.line}: " if label else ""
        yield f"{place}{finding.severity}[{finding.rule.id}]: {finding.message}"
    for problem in verdict.problems:
        yield f"{problem.outcome}: {problem.message}"


def _traces(verdict: Verdict) -> Iterator[str]:
    yield from (file_line(change, short_path) for change in verdict.files)
    yield from (f"held back from {upload.service}: {upload.what}" for upload in verdict.uploads)


def _tally(verdict: Verdict) -> dict[str, int]:
    severities = Counter(str(finding.severity) for finding in verdict.findings)
    unchecked = int(bool(verdict.problems))
    return {**severities, "steps": verdict.steps, "suppressed": len(verdict.suppressed), "unchecked": unchecked}

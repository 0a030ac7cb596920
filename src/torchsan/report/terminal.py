"""The report that people read."""

import signal
from collections import Counter
from collections.abc import Iterable, Iterator

from rich.text import Text

from torchsan.findings import Chart, FileChange, Finding, Outcome, Problem, Severity, Verdict, ranges
from torchsan.report.charts import chart_lines
from torchsan.report.snippet import Snippet
from torchsan.report.text import console, counted, short_path, styled

STYLES = {Severity.ERROR: "bold red", Severity.WARNING: "bold yellow", Severity.NOTE: "bold cyan"}
PROBLEM_STYLE = "bold magenta"
MOST_NEW_FILES = 10


def print_verdict(verdict: Verdict) -> None:
    output = console(stderr=True)
    for line in verdict_lines(verdict):
        output.print(line)


def print_finding(finding: Finding) -> None:
    """For what cannot wait until the command ends."""
    output = console(stderr=True)
    for line in Text(), *_finding(finding), Text():
        output.print(line)


def verdict_lines(verdict: Verdict) -> Iterator[Text]:
    blocks = [*map(_chart, verdict.charts), *map(_finding, verdict.findings), *map(_problem, verdict.problems)]
    if verdict.files:
        blocks.append(_files(verdict.files))
    for block in blocks:
        yield Text()
        yield from block
    if blocks:
        yield Text()
    yield styled(("torchsan: ", "bold"), _summary(verdict))


def _finding(finding: Finding) -> Iterator[Text]:
    style = STYLES[finding.severity]
    snippet = Snippet(
        [label for label in (finding.cause, *finding.trail, finding.symptom) if label and label.text], style
    )
    yield styled((f"{finding.severity}[{finding.rule.id}]", style), (f": {finding.message}", "bold"))
    yield from snippet.source()
    for note in filter(None, [_circumstances(finding), *finding.notes]):
        yield snippet.remark("note", note)
    for chart in finding.charts:
        yield snippet.remark("note", f"{chart.title}:")
        yield from _indented(chart_lines(chart))
    yield styled(("help", "bold green"), f": {finding.fix}")
    if finding.edit:
        yield from snippet.edit(finding.edit)
    if finding.remedy:
        yield snippet.remark("help", "torchsan has a safe way to do this:")
        yield from _indented(finding.remedy.splitlines())
    yield snippet.remark("help", f"for more, run `torchsan explain {finding.rule.id}`")


def _chart(chart: Chart) -> Iterator[Text]:
    yield styled((f"{chart.title}:", "bold"))
    yield from _indented(chart_lines(chart))


def _indented(lines: Iterable[str]) -> Iterator[Text]:
    return (styled(f"       {line}".rstrip()) for line in lines)


def _circumstances(finding: Finding) -> str:
    parts = [f"in {finding.module}" if finding.module else "", "" if finding.step is None else f"step {finding.step}"]
    if len(finding.ranks) > 1:
        is_comparison = finding.rule.family in ("collective", "replica")
        parts.append(f"ranks {ranges(finding.ranks)}" + ("" if is_comparison else f" (rank {finding.ranks[0]} shown)"))
    elif finding.ranks:
        parts.append(f"rank {finding.ranks[0]}")
    return ", ".join(filter(None, parts))


def _problem(problem: Problem) -> Iterator[Text]:
    snippet = Snippet([problem.where] if problem.where else [], PROBLEM_STYLE)
    yield styled((problem.outcome, PROBLEM_STYLE), (f": {problem.message}", "bold"))
    yield from snippet.source()
    if problem.outcome != Outcome.NOTHING_OBSERVED:
        yield snippet.remark("note", "this is a limit of torchsan, not a fault in your program")
    yield styled(("help", "bold green"), f": {problem.fix}")


def _files(changes: list[FileChange]) -> Iterator[Text]:
    yield styled(("files that this rehearsal wrote or deleted:", "bold"))
    for change in changes:
        if change.original:
            verb = "changed" if change.exists else "deleted"
            yield styled((f"  {verb} ", "yellow"), short_path(change.path), f"  (original kept at {change.original})")
    new = [change for change in changes if not change.original]
    for change in new[:MOST_NEW_FILES]:
        yield styled("  created ", short_path(change.path))
    if len(new) > MOST_NEW_FILES:
        yield styled(f"  and {len(new) - MOST_NEW_FILES} more, listed by --json")


def _summary(verdict: Verdict) -> str:
    tally = Counter(finding.severity for finding in verdict.findings)
    found = ", ".join(counted(tally[severity], severity) for severity in reversed(Severity) if tally[severity])
    steps = counted(verdict.steps, "optimizer step")
    match verdict.outcome:
        case Outcome.FINDINGS:
            return found
        case Outcome.CLEAN if verdict.headline:
            headline = verdict.headline
        case Outcome.CLEAN if verdict.steps == 0:
            headline = "no fault found, but no optimizer step ran"
        case Outcome.CLEAN:
            headline = f"clean after {steps}" + (", stopped by --steps" if verdict.reached_step_limit else "")
        case Outcome.SCRIPT_FAILED:
            headline = f"the command {_ending(verdict.command_status)}, for a reason that no rule explains"
        case Outcome.INTERRUPTED:
            headline = "interrupted"
        case _:
            headline = "no verdict: the run could not be checked in full"
    return f"{headline}; {found}" if found else headline


def _ending(status: int | None) -> str:
    if status is not None and -status in signal.valid_signals():
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"failed with status {status}"

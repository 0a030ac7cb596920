"""The sentences that all forms of the report share."""

import signal
from collections import Counter

from torchsan.findings import Coverage, Finding, Label, Outcome, Severity, Verdict, ranges
from torchsan.findings.edit import hunks
from torchsan.findings.rules import FAMILIES
from torchsan.report.text import counted

NOT_YOUR_FAULT = "this is a limit of torchsan, not a fault in your program"


def summary(verdict: Verdict) -> str:
    tally = Counter(finding.severity for finding in verdict.findings)
    found = [counted(tally[severity], severity) for severity in reversed(Severity) if tally[severity]]
    if verdict.suppressed:
        found.append(f"{len(verdict.suppressed)} suppressed")
    return "; ".join(filter(None, [_headline(verdict), ", ".join(found)]))


def is_untrained(verdict: Verdict) -> bool:
    """Tell whether a run is clean without any optimizer step, which must not read like a pass."""
    return verdict.outcome == Outcome.CLEAN and not verdict.headline and verdict.steps == 0


def _headline(verdict: Verdict) -> str:
    steps = _steps(verdict)
    so_far = f", after at least {counted(verdict.steps, 'optimizer step')}" if verdict.steps else ""
    match verdict.outcome:
        case Outcome.FINDINGS if _has_crashed(verdict):
            return f"the command {_ending(verdict.command_status)}{so_far}"
        case Outcome.FINDINGS:
            return ""
        case Outcome.CLEAN if is_untrained(verdict):
            return "training was not checked, because no optimizer step ran; no fault in what did run"
        case Outcome.CLEAN:
            size, stop = (" at full size", "there") if verdict.forecast else ("", "by --steps")
            return verdict.headline or f"clean after {steps}{size}" + f", stopped {stop}" * verdict.reached_step_limit
        case Outcome.SCRIPT_FAILED if any(finding.severity == Severity.ERROR for finding in verdict.suppressed):
            return f"the command {_ending(verdict.command_status)}{so_far}, with an error that is suppressed"
        case Outcome.SCRIPT_FAILED:
            return f"the command {_ending(verdict.command_status)}{so_far}, for a reason that no rule explains"
        case Outcome.INTERRUPTED:
            return f"interrupted{so_far}"
        case _:
            return "no verdict: the run could not be checked in full"


def _steps(verdict: Verdict) -> str:
    return "at least " * verdict.may_have_more_steps + counted(verdict.steps, "optimizer step")


def _has_crashed(verdict: Verdict) -> bool:
    """Tell whether a signal killed the command. A hang does not count, since torchsan kills that job itself."""
    has_hung = any(
        finding.rule.family == "collective" and finding.severity == Severity.ERROR for finding in verdict.findings
    )
    return (verdict.command_status or 0) < 0 and verdict.has_failed and not has_hung


def _ending(status: int | None) -> str:
    if status == -signal.SIGKILL:
        return "was killed by signal 9 (as the system does when memory runs out; --full-size needs little)"
    if status is not None and -status in signal.valid_signals():
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"failed with status {status}"


def extent(coverage: Coverage, verdict: Verdict) -> list[str]:
    """List what ran, such as ["2 virtual GPUs", "2 ranks", "20 optimizer steps", "43 collectives"]."""
    gpus = coverage.virtual_gpus or coverage.real_gpus
    machine = counted(gpus, f"{'virtual' if coverage.virtual_gpus else 'real'} GPU") if gpus else "no GPU"
    return [
        f"{machine} (unused)" if gpus and "device" in coverage.idle else machine,
        counted(coverage.ranks, "rank") + f" of {coverage.world}" * bool(coverage.world)
        if coverage.ranks
        else "no ranks",
        _steps(verdict),
        counted(coverage.collectives, "collective"),
    ]


def learned(coverage: Coverage) -> str:
    others = coverage.not_learned
    if not others:
        return counted(coverage.learned, "parameter tensor") if coverage.learned else ""
    names = ", ".join(others[:4]) + (f" and {len(others) - 4} more" if len(others) > 4 else "")
    return f"{coverage.learned} of {counted(coverage.learned + len(others), 'parameter tensor')}; not {names}"


def circumstances(finding: Finding) -> str:
    parts = [f"in {finding.module}" if finding.module else "", "" if finding.step is None else f"step {finding.step}"]
    if len(finding.ranks) > 1:
        is_comparison = any(family.compares_ranks for family in FAMILIES if family.name == finding.rule.family)
        parts.append(f"ranks {ranges(finding.ranks)}" + ("" if is_comparison else f" (rank {finding.ranks[0]} shown)"))
    elif finding.ranks:
        parts.append(f"rank {finding.ranks[0]}")
    return ", ".join(filter(None, parts))


def marked_labels(finding: Finding) -> list[Label]:
    """List the labels that have a text, from the cause to the symptom."""
    return list(dict.fromkeys(mark for mark in (finding.cause, *finding.trail, finding.symptom) if mark and mark.text))


def fix_in_full(finding: Finding) -> str:
    code = "\n".join(line.strip() for hunk in hunks(finding.edits) for line in hunk.after)
    fix = f"{finding.fix}: {code}" if code else finding.fix
    return f"{fix}\n{finding.remedy}" if finding.remedy else fix

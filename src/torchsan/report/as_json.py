"""The JSON report. Fields may be added; none is ever changed or removed."""

import json
from dataclasses import asdict

from torchsan.findings import Finding, Label, Problem, Verdict
from torchsan.findings.forecast import Forecast
from torchsan.report.wording import fix_in_full, summary

SCHEMA = 1
EDIT_FIELDS = ("file", "line", "column", "end_line", "end_column", "replacement")
MEMORY_FIELDS = (
    *("rank", "gpu", "name", "capacity", "allowance", "peak_allocated", "peak_reserved", "verdict"),
    *("parts", "modules", "savings"),
)


def as_json(verdict: Verdict) -> str:
    report = {
        "schema": SCHEMA,
        "outcome": verdict.outcome,
        "command_status": verdict.command_status,
        "findings": [_finding(finding) for finding in verdict.findings],
        "problems": [_problem(problem) for problem in verdict.problems],
        "files": [asdict(change) for change in verdict.files],
        "uploads": [asdict(upload) for upload in verdict.uploads],
        "steps": verdict.steps,
        "may_have_more_steps": verdict.may_have_more_steps,
        "remarks": verdict.remarks,
        "run_dir": verdict.run_dir,
        "charts": [asdict(chart) for chart in verdict.charts],
        "summary": summary(verdict),
        "coverage": verdict.coverage and asdict(verdict.coverage),
        "suppressed": [_finding(finding) for finding in verdict.suppressed],
        **(_forecast(verdict.forecast) if verdict.forecast else {}),
    }
    return json.dumps(report, indent=2) + "\n"


def _finding(finding: Finding) -> dict[str, object]:
    return {
        "rule": finding.rule.id,
        "family": finding.rule.family,
        "severity": finding.severity,
        "message": finding.message,
        "cause": finding.cause and _place(finding.cause),
        "symptom": finding.symptom and _place(finding.symptom),
        "ranks": finding.ranks,
        "fix": fix_in_full(finding),
        "edits": [{name: getattr(edit, name) for name in EDIT_FIELDS} for edit in finding.edits],
        "trail": [{**_place(label), "text": label.text} for label in finding.trail],
        "notes": finding.notes,
        "module": finding.module,
        "step": finding.step,
        "charts": [asdict(chart) for chart in finding.charts],
        **(asdict(finding.divergence) if finding.divergence else {}),
    }


def _forecast(forecast: Forecast) -> dict[str, object]:
    memory = [
        {
            **{name: getattr(gpu, name) for name in MEMORY_FIELDS},
            "lines": [{**_place(each.line), "size": each.size} for each in gpu.lines],
        }
        for gpu in forecast.gpus
    ]
    largest = {} if forecast.largest_batch is None else {"largest_batch": forecast.largest_batch}
    return {"memory": memory, "made_up_reads": list(map(_place, forecast.guesses)), **largest}


def _problem(problem: Problem) -> dict[str, object]:
    return {
        "outcome": problem.outcome,
        "message": problem.message,
        "where": problem.where and _place(problem.where),
        "fix": problem.fix,
    }


def _place(label: Label) -> dict[str, object]:
    return {"file": label.file, "line": label.line}

"""The report as SARIF 2.1.0, which code-scanning services show beside the lines."""

import hashlib
import json
import os
import re
from collections import Counter
from typing import Any
from urllib.parse import quote

from torchsan.findings import Edit, Finding, Label, Problem, Rule, Verdict
from torchsan.report import wording
from torchsan.report.explanation import explanation
from torchsan.report.paths import in_repository
from torchsan.report.printable import printable
from torchsan.report.text import version

SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
ROOT = "%SRCROOT%"
WHOLE_REPOSITORY = {"physicalLocation": {"artifactLocation": {"uri": ".", "uriBaseId": ROOT}}}
"""The location of a result without a line. Code scanning refuses a file in which a result has none."""
Json = dict[str, Any]


def as_sarif(verdict: Verdict) -> str:
    rules = dict.fromkeys(finding.rule for finding in verdict.findings)
    repeats: Counter[str] = Counter()
    invocation = {
        "executionSuccessful": verdict.exit_status(fail_on=None) == 0 or verdict.exit_status() == 1,
        "toolExecutionNotifications": [_notification(problem, verdict.root) for problem in verdict.problems],
        "properties": {"outcome": verdict.outcome, "summary": wording.summary(verdict)},
    }
    run = {
        "tool": {"driver": {"name": "torchsan", "version": version(), "rules": list(map(_rule, rules))}},
        "invocations": [invocation],
        "columnKind": "unicodeCodePoints",
        "results": [_result(finding, verdict.root, repeats) for finding in verdict.findings],
        # Not among the results: code scanning takes no notice of `suppressions`, and would open an alert for each.
        "properties": {"suppressed": [_result(finding, verdict.root, repeats) for finding in verdict.suppressed]},
    }
    return json.dumps({"$schema": SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(rule: Rule) -> Json:
    return {
        "id": rule.id,
        "shortDescription": _message(rule.title),
        "fullDescription": _message(rule.why),
        "help": _message(explanation(rule)),
        "defaultConfiguration": {"level": rule.severity},
        "properties": {"tags": [rule.family]},
    }


def _result(finding: Finding, root: str | None, repeats: Counter[str]) -> Json:
    main = finding.cause or finding.symptom or next(iter(wording.marked_labels(finding)), None)
    others = [label for label in wording.marked_labels(finding) if label != main]
    lines = [finding.message, wording.circumstances(finding), *finding.notes, f"Fix: {wording.fix_in_full(finding)}"]
    # By the line's text and not its number, so that an alert outlives edits above it.
    identity = json.dumps([finding.rule.id, main and _artifact(main.file, root), main and main.source.strip()])
    fingerprint = hashlib.sha256(identity.encode()).hexdigest()
    repeats[fingerprint] += 1
    return {
        "ruleId": finding.rule.id,
        "level": finding.severity,
        "message": _message("\n".join(filter(None, lines))),
        "locations": [_location(main, root) if main else WHOLE_REPOSITORY],
        "relatedLocations": [{"id": number, **_location(label, root)} for number, label in enumerate(others)],
        "partialFingerprints": {
            "torchsan/v1": fingerprint,
            "primaryLocationLineHash": f"{fingerprint[:16]}:{repeats[fingerprint]}",  # The only one that GitHub reads.
        },
        **({"fixes": [_fix(finding, root)]} if finding.edits else {}),
    }


def _fix(finding: Finding, root: str | None) -> Json:
    changes = [
        {
            "artifactLocation": _artifact(file, root),
            "replacements": [_replacement(edit) for edit in finding.edits if edit.file == file],
        }
        for file in dict.fromkeys(edit.file for edit in finding.edits)
    ]
    return {"description": _message(finding.fix), "artifactChanges": changes}


def _replacement(edit: Edit) -> Json:
    span = {"startLine": edit.line, "startColumn": edit.column, "endLine": edit.end_line, "endColumn": edit.end_column}
    return {"deletedRegion": span, "insertedContent": {"text": edit.replacement}}


def _notification(problem: Problem, root: str | None) -> Json:
    return {
        "level": "error",
        "message": _message(f"{problem.outcome}: {problem.message}\nFix: {problem.fix}"),
        "locations": [_location(problem.where, root)] if problem.where else [],
    }


def _location(label: Label, root: str | None) -> Json:
    region: Json = {"startLine": max(label.line, 1)}
    if 0 <= label.start < label.end:
        region.update(startColumn=label.start + 1, endColumn=label.end + 1)
    place = {"physicalLocation": {"artifactLocation": _artifact(label.file, root), "region": region}}
    return {**place, "message": _message(label.text)} if label.text else place


def _artifact(file: str, root: str | None) -> Json:
    relative = in_repository(file, root)
    uri = quote(relative or file, errors="surrogateescape" if _is_path(file) else "backslashreplace")
    if relative:
        return {"uri": uri, "uriBaseId": ROOT}
    return {"uri": f"file://{uri}" if os.path.isabs(file) else uri}


def _is_path(text: str) -> bool:
    """Tell whether each surrogate in a text can stand for an undecodable byte of a file name."""
    return not re.search("[\ud800-\udc7f\udd00-\udfff]", text)


def _message(text: str) -> Json:
    """Escape a message: SARIF reads `{0}` as a placeholder and `[text](target)` as a link."""
    text = "\n".join(map(printable, text.split("\n"))).replace("{", "{{").replace("}", "}}")
    return {"text": re.sub(r"([\\\[\]])", r"\\\1", text) if "](" in text else text}

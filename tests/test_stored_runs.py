"""Runs with ranks that release 6282904 stored are reported as that release reported them.

Beside each `run` lie the release's four reports of it, the page without its style sheet. Never rewrite them.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
from harness import torchsan_here

STORED = Path(__file__).parent / "stored" / "runs-with-ranks"


def as_far_as(expected, actual):
    """Return `actual` without the fields that `expected` lacks, since a report may gain fields."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        return {key: as_far_as(expected[key], value) for key, value in actual.items() if key in expected}
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        return list(map(as_far_as, expected, actual))
    return actual


def sarif_results(text):
    """Leave out the tool's version and its description of the rules, which no run stores."""
    (run,) = json.loads(text)["runs"]
    return {**run, "tool": [rule["id"] for rule in run["tool"]["driver"]["rules"]]}


def page_body(text):
    return re.search(r"(?s)<body.*<footer", text)[0]


@pytest.mark.parametrize("name", ["hang", "drift", "edit", "charts"])
@pytest.mark.parametrize(
    ("suffix", "content"), [("txt", str), ("json", json.loads), ("sarif", sarif_results), ("html", page_body)]
)
def test_report_is_the_releases(tmp_path, name, suffix, content):
    shutil.copytree(STORED / name / "run", tmp_path / "run")
    result = torchsan_here(tmp_path, "report", "--sarif", "report.sarif", "--html", "report.html", "run")
    (tmp_path / "report.txt").write_text(re.sub(r".*`torchsan fix` can try.*\n", "", result.stderr), encoding="utf-8")
    expected, actual = (
        content((folder / f"report.{suffix}").read_text(encoding="utf-8").replace(str(tmp_path), "/project"))
        for folder in (STORED / name, tmp_path)
    )
    assert result.status == 1
    assert as_far_as(expected, actual) == expected

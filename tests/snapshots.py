"""Pin each rule's terminal text, as one of the tests that show the rule prints it.

The first line of `snapshots/FAMILY/RULE.txt` names that test. `pytest --update-snapshots` rewrites the snapshots of
the tests that it runs, and gives a rule that has none to the first test that shows it.
"""

import difflib
import functools
import re
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
FOLDER = TESTS / "snapshots"
FINDING = re.compile(r"(?ms)^(?:error|warning|note)\[(\S+)\]: .*?`torchsan explain \1`$")
SOURCE_LINE = re.compile(r" *\d+ [|+-]( |$)")
UNSTABLE = {
    r"(?<![\w.])-?\d+(\.\d+(e[+-]?\d+)?|e[+-]\d+|(,\d{3})+|(?=%))": "#",
    r"capsule-\d+-\w+": "capsule-#",
    r"here they differ .*": "here they differ #",
    r"^( {7}\S+)( +(#|\d+|not finite))+$": r"\1 #",  # A row of a chart.
}
"""What depends on the seed or the machine, with its replacement."""
RACY = {
    r"(?m)^ *= note: ranks? [\d, -]+: (waiting|in its own code|ended|no log).*\n": "",
    r"(?m)(^ *= note: (.*, )?)ranks? [\d-]+( \(rank \d+ shown\))?$": r"\1ranks #",
    r"cuda:\d|(?<=`device_ids` is )\[\d\]": "#",
    r"(\.\d+ on rank )\d+": r"\1#",
}
"""What depends on how far each rank had got when the job was ended, and on which rank was heard first."""
reports = []
"""For each report that the running test has made, a function that returns its terminal text."""


def path_of(rule):
    return FOLDER / f"{rule}.txt"


@functools.cache
def owners():
    """Map each rule that has a snapshot to the id of the test that shows it."""
    return {
        f"{path.parent.name}/{path.stem}": path.read_text(encoding="utf-8").partition("\n")[0]
        for path in FOLDER.glob("*/*.txt")
    }


def replaced(patterns, text):
    for pattern, replacement in patterns.items():
        text = re.sub(pattern, replacement, text)
    return text


def normalised(text, temporary):
    """Remove the test's paths and the unstable numbers. `temporary` holds the tests' folders."""
    text = re.sub(rf"{re.escape(str(temporary))}/[^/]+/|{re.escape(str(TESTS))}/|(?<=--> )tests/", "", text)
    return "".join(f"{line if SOURCE_LINE.match(line) else replaced(UNSTABLE, line)}\n" for line in text.splitlines())


def check(test, temporary, *, update):
    """Compare the reports of a test that has passed with the snapshots that name it."""
    owned = {rule for rule, owner in owners().items() if owner == test}
    if not (owned or update):
        return
    shown = {}
    for report in reports:
        for finding in FINDING.finditer(report()):
            shown.setdefault(finding[1], f"{test}\n\n{normalised(finding[0], temporary)}")
    if lost := owned - shown.keys():
        pytest.fail(f"this test no longer shows {', '.join(lost)}; delete that snapshot, and update with one that does")
    for rule, text in shown.items():
        if update and owners().setdefault(rule, test) == test:
            path_of(rule).parent.mkdir(parents=True, exist_ok=True)
            path_of(rule).write_text(text, encoding="utf-8")
        elif rule in owned:
            stored = path_of(rule).read_text(encoding="utf-8")
            if changes := "".join(difflib.unified_diff(stored.splitlines(True), text.splitlines(True))):
                pytest.fail(f"the text of {rule} has changed; if that is meant, use --update-snapshots\n{changes}")


def check_owners_exist(tests):
    """Refuse a snapshot whose test is gone, since nothing would compare it. `tests` are the ids of whole files."""
    files = {test.partition("::")[0] for test in tests}
    for rule, owner in owners().items():
        file = owner.partition("::")[0]
        if owner not in tests and (file in files or not (TESTS.parent / file).exists()):
            raise pytest.UsageError(f"{path_of(rule)} names a test that does not exist: {owner}")

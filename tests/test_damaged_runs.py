"""A run directory may be cut short, damaged or from someone else. It gives a report or one clear refusal."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from harness import STORED_RUN, torchsan_here
from hypothesis import given, settings
from hypothesis import strategies as st
from rank_logs import skipping_job

from torchsan.findings import Chart, Finding, Series
from torchsan.findings.rules import CATALOGUE
from torchsan.findings.rules.device import MIXED_OPERANDS
from torchsan.report.as_html import as_html
from torchsan.report.as_json import as_json
from torchsan.report.as_sarif import as_sarif
from torchsan.report.terminal import verdict_lines
from torchsan.runlog import EventWriter, Kind, RunDirectory
from torchsan.runlog.ranks import Joined, RankWriter
from torchsan.stored.files import Unreadable
from torchsan.supervisor import judge

ODD_VALUES = [None, True, -1, 7, 10**30, 1e308, float("nan"), "", "\0\ud800/../x", [], [[]], [None, 1], {}, {"a": 1}]
_opened = None


def _note_open(event, args):
    if event == "open" and _opened is not None:
        _opened.append(args[0])


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """With a record of most kinds."""
    folder = tmp_path_factory.mktemp("whole")
    shutil.copytree(STORED_RUN, folder / "run")
    run = RunDirectory(str(folder / "run"))
    os.mkdir(run.ranks)
    skipping_job(run, folder / "train.py", world=2, skipping=[1])
    log = EventWriter(run)
    chart = Chart("scale", "step", list(map(str, range(13))), [Series("x", [1.0, None, *range(11)])], True)
    log.write(Kind.FINDING, finding=Finding(MIXED_OPERANDS, "message", None, "fix", charts=[chart]).to_record())
    log.write(Kind.FILE, path="/project/last.pt", kept=True, is_scratch=False)
    log.write(Kind.COVERED, families=["device"])
    log.write(Kind.STEP, count=3)
    log.write(Kind.PROBLEM, outcome="unsupported", message="graphs", fix="do without")
    return folder / "run"


@pytest.fixture
def run(whole, tmp_path):
    return Path(shutil.copytree(whole, tmp_path / "run"))


@contextlib.contextmanager
def damaged(whole, random, with_html):
    """Yields a file of a copy of the run, and then reads that copy."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(whole, folder, dirs_exist_ok=True)
        # Logs have random names, so they are told apart by what they hold.
        yield random.choice(sorted(Path(folder).rglob("*.json*"), key=lambda file: file.read_bytes()[:60]))
        try:
            verdict = judge([RunDirectory(folder)])
        except Unreadable as error:
            assert folder in str(error)
            return
        # Each report must be valid UTF-8, and hold every finding.
        report, sarif = (json.loads(render(verdict).encode()) for render in (as_json, as_sarif))
        terminal = "\n".join(line.plain for line in verdict_lines(verdict)).encode()
        rules = [finding.rule.id for finding in verdict.findings]
        assert [finding["rule"] for finding in report["findings"]] == rules
        assert [result["ruleId"] for result in sarif["runs"][0]["results"]] == rules
        for text in [terminal, as_html(verdict).encode()] if with_html else [terminal]:
            assert [rule for rule in rules if rule in CATALOGUE and rule.encode() not in text] == []
        assert verdict.exit_status() in (1, 3, 4, 130, 143)


@settings(max_examples=100)
@given(random=st.randoms(use_true_random=True), noise=st.binary(max_size=8), keeps_the_rest=st.booleans())
def test_truncated_or_overwritten_bytes(whole, random, noise, keeps_the_rest):
    with damaged(whole, random, with_html=False) as file:
        content = file.read_bytes()
        at = random.randrange(len(content))
        file.write_bytes(content[:at] + noise + content[at + len(noise) :] * keeps_the_rest)


@settings(max_examples=200)
@given(random=st.randoms(use_true_random=True))
def test_field_of_the_wrong_kind(whole, random):
    with damaged(whole, random, with_html=True) as file:
        rows = [json.loads(line) for line in file.read_text().splitlines()]
        holder, key = random.choice(list(fields_in(rows)))
        holder[key] = random.choice(ODD_VALUES)
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def fields_in(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from fields_in(value[key])


@pytest.mark.parametrize("folder", ["events", "ranks"])
@pytest.mark.parametrize("line", [b"garbage\n", b"[" * 100_000 + b"\n"], ids=["garbage", "nested"])
def test_damaged_log_is_never_passed_off_as_whole(run, folder, line):
    (run / folder / "1-damaged.0000.jsonl").write_bytes(line)
    verdict = judge([RunDirectory(str(run))])
    assert "1-damaged.0000.jsonl is damaged" in verdict.problems[-1].message
    assert verdict.findings


def link(path):
    shutil.move(path, path.parents[1] / "elsewhere")
    path.symlink_to(path.parents[1] / "elsewhere")


def pipe(path):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize("part", ["run.json", "events/*.jsonl", "ranks/*.jsonl"])
@pytest.mark.parametrize(
    ("spoil", "text"),
    [(link, "is a symbolic link"), (pipe, "not a regular file"), (lambda path: os.truncate(path, 1 << 30), "limit")],
)
def test_link_pipe_or_huge_file_is_refused(run, part, spoil, text):
    spoil(next(run.glob(part)))
    result = torchsan_here(run.parent, "report", run)
    assert (result.status, result.stderr.count("\n")) == (2, 1)
    assert text in result.stderr


@pytest.mark.parametrize("folder", ["events", "ranks"])
def test_linked_folder_is_refused(run, folder):
    link(run / folder)
    with pytest.raises(Unreadable, match="is a symbolic link"):
        judge([RunDirectory(str(run))])


def test_absurd_world_and_path_out_of_the_directory_are_refused(run):
    directory = RunDirectory(str(run))
    EventWriter(directory).write(Kind.FILE, path="/../../../secret", kept=True)
    with pytest.raises(Unreadable, match="leads out of the run directory"):
        judge([directory])
    RankWriter(directory).write(Joined("other", 0, 10**12, may_restart=False))
    with pytest.raises(Unreadable, match="more ranks than the limit"):
        judge([directory])


def test_branch_is_named_without_opening_a_file_outside(run):
    global _opened
    judge([RunDirectory(str(run))])  # So that all is imported.
    sys.addaudithook(_note_open)
    _opened = opened = []
    try:
        verdict = judge([RunDirectory(str(run))])
    finally:
        _opened = None
    assert "if not keep:" in [finding.cause.source.strip() for finding in verdict.findings if finding.cause]
    assert {Path(path).is_relative_to(run) for path in opened if isinstance(path, str)} == {True}

"""The run directory's format."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchsan.findings import Edit, Outcome
from torchsan.runlog import EventReader, EventWriter, Kind, RunDirectory, writer
from torchsan.stored.files import Unreadable
from torchsan.supervisor import judge

STORED = Path(__file__).parent / "stored"


def new_run(folder):
    run = RunDirectory(str(folder))
    run.create()
    return run


@given(st.lists(st.text(), min_size=1, max_size=5), st.floats(0, 1))
def test_torn_record_is_harmless_and_is_read_once_it_is_complete(texts, share):
    with tempfile.TemporaryDirectory() as folder:
        run = new_run(folder)
        log = EventWriter(run)
        for text in texts:
            log.write(Kind.UNCAUGHT, error=text)
        (segment,) = Path(run.events).glob("*.jsonl")
        whole = segment.read_bytes()
        cut = int(share * len(whole))
        reader = EventReader(run)
        segment.write_bytes(whole[:cut])
        early = reader.read_new()
        segment.write_bytes(whole)
        assert len(early) == whole[:cut].count(b"\n")
        assert [event.data["error"] for event in early + reader.read_new()] == texts


def test_long_log_is_split_into_segments(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 200)
    run = new_run(tmp_path)
    log = EventWriter(run)
    for count in range(20):
        log.write(Kind.COVERED, count=count)
    assert len(list(Path(run.events).glob("*.jsonl"))) > 1
    assert [event.data["count"] for event in EventReader(run).read_new()] == list(range(20))


def test_newer_format_is_refused(tmp_path):
    run = new_run(tmp_path)
    Path(run.manifest).write_text(json.dumps({"format": 99, "started": 0}))
    with pytest.raises(Unreadable, match="format 99"):
        judge([run])


def test_run_whose_supervisor_was_killed_is_not_clean(tmp_path):
    run = new_run(tmp_path)
    EventWriter(run).write(Kind.TORCH_IMPORTED)
    assert judge([run]).outcome == Outcome.INTERRUPTED


def test_stored_run_of_format_1_opens_whole():
    verdict = judge([RunDirectory(str(STORED / "run-format-1"))])
    (finding,) = verdict.findings
    assert (finding.rule.id, finding.severity, finding.cause.line) == ("device/output-left-gpu", "error", 13)
    before, after = "        out = torch.zeros(x.shape)", "        out = torch.zeros(x.shape, device=x.device)"
    assert finding.edits == [Edit("/project/train.py", 13, 1, 13, 35, after, before)]

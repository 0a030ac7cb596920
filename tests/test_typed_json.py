"""Stored JSON becomes a typed record, or is refused."""

import math
import subprocess
import sys

import pytest

from torchsan.findings import Series
from torchsan.recordings import Summary
from torchsan.recordings.records import encode_record
from torchsan.stored.files import Unreadable
from torchsan.stored.typed_json import parse, parse_record

LEAST = b'{"name": "", "torch": "2", "machine": "x", "started": 0'


def test_non_finite_floats_and_lone_surrogates_round_trip():
    stored = Summary("caf\udce9.py", "2", "x", math.nan, worst={"\ud800": math.inf}, losses=[(0, -math.inf)])
    read = parse_record(Summary, encode_record(stored), "file")
    assert math.isnan(read.started)
    assert (read.name, read.worst, read.losses) == (stored.name, stored.worst, stored.losses)


def test_chart_has_a_gap_where_a_stored_value_is_not_finite():
    assert parse(Series, {"name": "loss", "values": [1, math.nan, math.inf]}).values == [1.0, None, None]


def test_field_with_a_default_may_be_missing_and_an_unknown_one_is_skipped():
    assert parse_record(Summary, LEAST + b', "added_later": 1}', "file") == Summary("", "2", "x", 0.0)


@pytest.mark.parametrize(
    "text", [b"{}", b"[]", LEAST, LEAST + b', "steps": true}', LEAST + b', "steps": 18446744073709551616}']
)
def test_record_that_does_not_fit_is_refused(text):
    with pytest.raises(Unreadable, match="file is damaged"):
        parse_record(Summary, text, "file")


def test_formats_are_written_without_the_decoder():
    code = "import sys, torchsan.runlog.ranks, torchsan.findings, torchsan.recordings; print('msgspec' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"

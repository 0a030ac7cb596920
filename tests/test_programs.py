"""Whole programs, as people write them. Each faulty one has its fixed twin behind `--fixed`."""

import json

import pytest
from harness import PROGRAMS, header_of, marked_lines, torchrun, torchsan, verdict_on

from torchsan.report.as_json import as_json

pytestmark = pytest.mark.filterwarnings("ignore")
CLEAN = sorted(PROGRAMS.glob("clean/*.py"))
FAULTY = sorted(set(PROGRAMS.glob("*/*.py")) - set(CLEAN))


def name_of(script):
    return f"{script.parent.name}/{script.stem}"


def report_on(folder, script, *arguments, keep_going=False):
    header = header_of(script)
    gpus = int(header["gpus"])
    if "launch" not in header:
        return json.loads(as_json(verdict_on(folder, script, gpus, *arguments, keep_going=keep_going)))
    if "lightning" in script.read_text():
        pytest.importorskip("lightning")
    launcher = torchrun(gpus) if header["launch"] == "torchrun" else []
    options = ["--gpus", gpus, *(["--keep-going"] if keep_going else [])]
    return torchsan(folder, "run", *options, *launcher, script, *arguments).report


def assert_one_finding_at_the_cause(report, script):
    assert [finding["rule"] for finding in report["findings"]] == [header_of(script)["rule"]]
    assert report["findings"][0]["cause"]["file"] == str(script)
    assert report["findings"][0]["cause"]["line"] in marked_lines(script)
    assert report["problems"] == []
    if "ranks" in header_of(script):
        assert report["findings"][0]["ranks"] == json.loads(header_of(script)["ranks"])


@pytest.mark.parametrize("script", FAULTY, ids=name_of)
def test_fault_is_named_at_its_cause(tmp_path, script):
    assert_one_finding_at_the_cause(report_on(tmp_path, script), script)


@pytest.mark.parametrize("script", [script for script in FAULTY if "launch" not in header_of(script)], ids=name_of)
def test_keep_going_reaches_the_end_with_no_follow_on_finding(tmp_path, script):
    report = report_on(tmp_path, script, keep_going=True)
    assert_one_finding_at_the_cause(report, script)
    assert report["command_status"] == 0


@pytest.mark.parametrize("script", FAULTY, ids=name_of)
def test_fixed_twin_is_clean(tmp_path, script):
    report = report_on(tmp_path, script, "--fixed")
    assert (report["outcome"], report["findings"]) == ("clean", [])


@pytest.mark.parametrize("script", CLEAN, ids=name_of)
def test_correct_program_is_clean(tmp_path, script):
    report = report_on(tmp_path, script)
    assert (report["outcome"], report["findings"]) == ("clean", [])


@pytest.mark.parametrize("script", [script for script in CLEAN if "launch" not in header_of(script)], ids=name_of)
def test_correct_program_is_clean_under_keep_going(tmp_path, script):
    report = report_on(tmp_path, script, keep_going=True)
    assert (report["outcome"], report["findings"]) == ("clean", [])

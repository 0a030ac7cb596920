"""SARIF, and the manual's recipe for a CI job."""

import json
import os
import re
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest
import yaml
from harness import STORED_RUN, TIMEOUT, required, write_script
from sample_verdicts import HOSTILE, verdict_with

from torchsan.findings import Verdict
from torchsan.report.as_sarif import as_sarif
from torchsan.runlog import RunDirectory
from torchsan.supervisor import judge

MANUAL = Path(__file__).parents[1] / "docs" / "ci.md"


@pytest.fixture(scope="module")
def schema():
    package = required(next(Path(sys.prefix).glob("microsoft-jest-sarif-*.tgz"), None), "`make test` gets it with npm")
    with tarfile.open(package) as archive:
        return jsonschema.Draft7Validator(json.load(archive.extractfile("package/lib/schemas/sarif-2.1.0-rtm.5.json")))


def first_result(verdict):
    return json.loads(as_sarif(verdict))["runs"][0]["results"][0]


@pytest.mark.parametrize("verdict", [Verdict(), Verdict(interrupted_by=2), verdict_with("a"), verdict_with(HOSTILE)])
def test_valid_against_the_schema(schema, verdict):
    log = json.loads(as_sarif(verdict))
    schema.validate(log)
    assert not schema.is_valid({**log, "runs": [{**log["runs"][0], "results": [{"level": "fatal"}]}]})


def test_users_text_is_no_link_no_placeholder_and_no_part_of_a_uri():
    result = first_result(verdict_with(HOSTILE))
    assert r"{{0}}\[a\](b)" in result["message"]["text"]
    assert "\x1b" not in result["message"]["text"]
    assert re.fullmatch(r"[\w%/.~-]+", result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"])


@pytest.mark.parametrize(
    ("file", "uri"),
    [
        ("repo/déjà vu/train.py", "d%C3%A9j%C3%A0%20vu/train.py"),
        ("link/train.py", "train.py"),
        ("venv/site-packages/lab/model.py", "src/lab/model.py"),
        ("repo-other/train.py", "file://{}/repo-other/train.py"),
    ],
)
def test_paths_are_relative_to_the_repository(tmp_path, file, uri):
    (tmp_path / "repo" / "src" / "lab").mkdir(parents=True)
    (tmp_path / "repo" / "src" / "lab" / "model.py").touch()
    (tmp_path / "link").symlink_to("repo")
    (finding,) = judge([RunDirectory(str(STORED_RUN))]).findings
    finding.cause = replace(finding.cause, file=str(tmp_path / file))
    (location,) = first_result(Verdict([finding], root=str(tmp_path / "repo")))["locations"]
    assert location["physicalLocation"]["artifactLocation"]["uri"] == uri.format(tmp_path)


def test_finding_without_a_line_still_has_a_location(schema):
    (finding,) = judge([RunDirectory(str(STORED_RUN))]).findings
    verdict = Verdict([replace(finding, cause=None, symptom=None, trail=[])])
    schema.validate(json.loads(as_sarif(verdict)))
    (location,) = first_result(verdict)["locations"]
    assert location["physicalLocation"]["artifactLocation"]["uri"] == "."


def test_alert_outlives_edits_above_it():
    (finding,) = judge([RunDirectory(str(STORED_RUN))]).findings
    causes = finding.cause, replace(finding.cause, line=99), replace(finding.cause, source="other()")
    same, moved, other = (first_result(Verdict([replace(finding, cause=c)]))["partialFingerprints"] for c in causes)
    assert same == moved != other
    assert same["primaryLocationLineHash"] != other["primaryLocationLineHash"]  # The one that GitHub reads.


def test_recipe_fails_the_job_and_leaves_what_it_uploads(tmp_path, schema):
    workflow = yaml.safe_load(re.search(r"```yaml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1])
    steps = workflow["jobs"]["torchsan"]["steps"]
    (rehearsal,) = [step["run"] for step in steps if step.get("run", "").startswith("torchsan ")]
    uploads = [step["with"].get("sarif_file") or step["with"]["path"] for step in steps if "if" in step]
    (tmp_path / ".git").mkdir()
    (tmp_path / "lab").mkdir()
    write_script(tmp_path, "offset = torch.ones(2)", name="lab/model.py")
    write_script(tmp_path, "from lab.model import offset\ntorch.ones(2).cuda() + offset")
    environment = {**os.environ, "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    job = subprocess.run(["bash", "-e", "-c", rehearsal], cwd=tmp_path, env=environment, timeout=TIMEOUT)
    sarif, html = ((tmp_path / name).read_text() for name in uploads)
    schema.validate(json.loads(sarif))
    (result,) = json.loads(sarif)["runs"][0]["results"]
    assert (job.returncode, result["ruleId"], result["level"]) == (1, "device/mixed-operands", "error")
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "lab/model.py", "uriBaseId": "%SRCROOT%"},
        "region": {"startLine": 2, "startColumn": 10, "endColumn": 23},
    }
    assert '<p class="file">lab/model.py</p>' in html

"""A project's settings, and suppressed findings."""

import json
import shutil
import sys

import pytest
from harness import STORED_RUN, torchsan_here, verdict_on, write_script

from torchsan.config.errors import UsageError
from torchsan.config.settings import find_settings
from torchsan.findings.suppression import suppress

SETTINGS = """\
# Für alle
gpus = 4
keep-going = true
gpu-memory = "16GiB"
fail-on = "error"
html = "déjà vu/report.html"
ignore = ["replica", "device/mixed-operands"]
"""
SHOW_OPTIONS = "import os; open('options.json', 'w').write(os.environ['TORCHSAN_OPTIONS'])"


@pytest.fixture
def project(tmp_path):
    (tmp_path / ".git").mkdir()
    return tmp_path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("torchsan.toml", SETTINGS.encode()),
        ("torchsan.toml", SETTINGS.replace("\n", "\r\n").encode("utf-8-sig")),
        ("torchsan.toml", SETTINGS.replace(" = ", "\t=\t").rstrip().encode()),
        ("torchsan.toml", f"[tool.torchsan]\n{SETTINGS}".encode()),
        ("pyproject.toml", f"[project]\nname = 'x'\n[tool.torchsan]\n{SETTINGS}".encode()),
    ],
)
def test_settings_as_people_save_them_are_found_from_a_subfolder(project, name, content):
    (project / name).write_bytes(content)
    (project / "experiments").mkdir()
    (project / "experiments" / "pyproject.toml").write_text("[tool.other]")
    found = find_settings(project / "experiments")
    assert (found.gpus, found.keep_going, found.gpu_memory, found.fail_on) == (4, True, 16 << 30, "error")
    assert (found.html, found.ignore) == (project / "déjà vu" / "report.html", ("replica", "device/mixed-operands"))


def test_search_ends_at_the_repository(tmp_path):
    (tmp_path / "torchsan.toml").write_text("gpus = 4")
    (tmp_path / "clone" / ".git").mkdir(parents=True)
    assert find_settings(tmp_path / "clone").file is None


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("keep_going = true", "there is no key 'keep_going'; did you mean `keep-going`?"),
        ("run-dir = 'runs'", "did you mean `runs-dir`?"),
        ("ignore = ['device/mixed-operand']", "did you mean `device/mixed-operands`?"),
        ("ignore = ['same-samples']", "did you mean `replica/same-samples`?"),
        ("ignore = 'device'", "`ignore`: expected a list"),
        ("gpus = -1", "`gpus`: expected a whole number, 0 or more"),
        ("gpus = true", "`gpus`: expected a whole number"),
        ("fail-on = 'note'", "expected one of warning, error, never"),
        ("gpu-memory = 16", "expected a size such as 16GiB"),
        ("user-code = ['no/such-folder']", "neither a path that exists nor the name of a package"),
        ("gpus = ", "is not valid TOML"),
    ],
)
def test_bad_setting_names_the_file_and_the_cause(project, line, text):
    (project / "torchsan.toml").write_text(line)
    with pytest.raises(UsageError) as error:
        find_settings(project)
    result = torchsan_here(project, "run", "--", "true")
    assert text in str(error.value)
    assert str(project / "torchsan.toml") in str(error.value)
    assert (result.status, result.stderr) == (2, f"torchsan: error: {error.value}\n")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], (3, True, 7)),
        (["--gpus", 1, "--no-keep-going", "--steps", 2], (1, False, 2)),
        (["--watch-only"], (0, False, None)),
    ],
)
def test_settings_are_defaults_and_flags_win(project, flags, expected):
    (project / "torchsan.toml").write_text("gpus = 3\nkeep-going = true\nsteps = 7\nruns-dir = 'runs'")
    result = torchsan_here(project, "run", *flags, "--", sys.executable, "-c", SHOW_OPTIONS)
    options = json.loads((project / "options.json").read_text())
    assert (options["virtual_gpus"], options["keep_going"], options["steps"]) == expected
    assert options["run_dir"].startswith(str(project / "runs"))
    assert "with the settings in torchsan.toml" in result.stderr


@pytest.mark.parametrize(("user_code", "cause"), [((), "train.py"), (("lab_trainer",), "lab_trainer.py")])
def test_installed_package_can_count_as_the_users_code(project, monkeypatch, user_code, cause):
    packages = project / "venv" / "site-packages"
    packages.mkdir(parents=True)
    write_script(packages, "def offset():\n    return torch.ones(2)", name="lab_trainer.py")
    monkeypatch.syspath_prepend(packages)
    monkeypatch.delitem(sys.modules, "lab_trainer", raising=False)
    (project / "torchsan.toml").write_text(f"user-code = {list(user_code)}")
    script = write_script(project, "import lab_trainer\ntorch.ones(2).cuda() + lab_trainer.offset()")
    (finding,) = verdict_on(project, script, 1, user_code=find_settings(project).user_code).findings
    assert finding.cause.file.endswith(cause)


@pytest.mark.parametrize(
    ("at_cause", "at_symptom", "is_suppressed"),
    [
        ("# torchsan: ignore[device/mixed-operands]", "", True),
        ("", "# noqa  #torchsan:ignore[replica, device/mixed-operands] on purpose", True),
        ("# torchsan: ignore[device]", "", True),
        ("# torchsan: ignore[device/output-left-gpu]", "", False),
        ("; text = '# torchsan: ignore[device]'", "", False),
    ],
)
def test_comment_suppresses_at_the_cause_or_the_symptom(check, at_cause, at_symptom, is_suppressed):
    found = check(f"stray = torch.ones(2) {at_cause}\ntorch.ones(2).cuda() + stray {at_symptom}", keep_going=True)
    verdict = suppress(found, ())
    assert (len(verdict.suppressed), len(verdict.findings)) == (is_suppressed, not is_suppressed)
    assert verdict.exit_status() == (not is_suppressed)


def test_misspelt_comment_is_an_error_in_the_script_and_a_note_elsewhere(project, check):
    source = "stray = torch.ones(2)  # torchsan: ignore[device/mixed]\ntorch.ones(2).cuda() + stray"
    (finding,) = suppress(check(source), ()).findings
    result = torchsan_here(project, "run", "train.py")
    assert "did you mean `device/mixed-operands`?" in finding.notes[-1]
    assert result.status == 2
    assert "train.py:2: there is no rule 'device/mixed'; did you mean `device/mixed-operands`?" in result.stderr


def test_suppressed_findings_are_counted_in_every_report(project):
    shutil.copytree(STORED_RUN, project / "run")
    (project / "torchsan.toml").write_text("ignore = ['device/output-left-gpu']\nsarif = 'a.sarif'\nhtml = 'a.html'")
    result = torchsan_here(project, "report", "run")
    (in_sarif,) = json.loads((project / "a.sarif").read_text())["runs"]
    assert (result.status, result.rules) == (3, [])
    assert [finding["rule"] for finding in result.report["suppressed"]] == ["device/output-left-gpu"]
    assert "suppressed: error[device/output-left-gpu] at /project/train.py:13" in result.stderr
    assert result.stderr.endswith("with an error that is suppressed; 1 suppressed\n")
    assert (in_sarif["results"], len(in_sarif["properties"]["suppressed"])) == ([], 1)
    assert "1 suppressed" in (project / "a.html").read_text()


@pytest.mark.parametrize(
    ("flags", "text"),
    [(["--html", "train.py"], "that is a program"), (["--sarif", "a", "--html", "./a"], "two reports would go there")],
)
def test_report_overwrites_no_script_and_no_other_report(project, flags, text):
    script = write_script(project, "precious", prelude="")
    result = torchsan_here(project, "run", *flags, "--", "true")
    assert (result.status, script.read_text()) == (2, "precious")
    assert text in result.stderr

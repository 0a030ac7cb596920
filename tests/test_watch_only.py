"""A production job is left alone."""

import os
import signal
import subprocess
import sys

import pytest
from harness import TIMEOUT, command_line, torchsan, torchsan_here, write_script

from torchsan.supervisor import command, gpus

PREEMPTED = """
    import signal, time
    received = []
    signal.signal(signal.SIGTERM, lambda *_: received.append(1))
    print("ready", flush=True)
    while not received:
        time.sleep(0.02)
    time.sleep(2)
    open("saved", "w").write(str(len(received)))
"""
FAULTY = """
    import sys
    weight = torch.zeros(1, requires_grad=True)
    weight.sqrt().sum().backward()
    torch.optim.SGD([weight], lr=0.1).step()
    sys.exit(99)
"""


@pytest.mark.parametrize(("line", "status"), [("exit 0", 0), ("exit 99", 99), ("kill -USR1 $$", 128 + signal.SIGUSR1)])
def test_the_status_is_the_commands_own(tmp_path, line, status):
    assert torchsan_here(tmp_path, "run", "--watch-only", "--", "sh", "-c", line).status == status


@pytest.mark.parametrize(("options", "status"), [((), 99), (("--fail-on", "error"), 1)], ids=str)
def test_only_an_explicit_fail_on_changes_the_status(tmp_path, options, status):
    (tmp_path / "torchsan.toml").write_text('fail-on = "warning"')
    result = torchsan(tmp_path, "run", "--watch-only", *options, write_script(tmp_path, FAULTY))
    assert (result.status, result.report["outcome"], result.report["command_status"]) == (status, "findings", 99)


def test_without_an_nvidia_gpu_it_is_no_rehearsal(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "count_real_gpus", lambda environment: 0)
    (tmp_path / "torchsan.toml").write_text("gpus = 4\nsteps = 3")
    source = "import os; open('saw', 'w').write(f'{torch.cuda.device_count()} {os.getenv(\"WANDB_MODE\")}')"
    result = torchsan_here(
        tmp_path, "run", "--watch-only", write_script(tmp_path, source + "; nn.ReLU()(torch.ones(1))")
    )
    assert (result.report["coverage"]["virtual_gpus"], result.report["files"]) == (0, [])
    assert (tmp_path / "saw").read_text().endswith(" None")


def test_a_trainer_behind_a_shell_gets_one_sigterm_and_time_to_save(tmp_path):
    script = write_script(tmp_path, PREEMPTED, prelude="")
    arguments = command_line("run", "--watch-only", "--", "bash", "-c", f"{sys.executable} {script}; echo end")
    with subprocess.Popen(arguments, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdout.readline() == b"ready\n"
        os.killpg(process.pid, signal.SIGTERM)
        process.communicate(timeout=TIMEOUT)
    assert (process.returncode, (tmp_path / "saved").read_text()) == (143, "1")


def test_a_requeued_job_starts_and_each_attempt_has_its_report(tmp_path):
    for status in 99, 0:
        line = ["--", "sh", "-c", f"exit {status}"]
        assert torchsan_here(tmp_path, "run", "--watch-only", "--run-dir", "job", *line).status == status
    attempts = [("--attempt", 1), ()]
    assert [torchsan_here(tmp_path, "report", *one, "job").report["command_status"] for one in attempts] == [99, 0]
    assert torchsan_here(tmp_path, "report", "--attempt", 3, "job").status == 2


@pytest.mark.parametrize("options", [("--watch-only",), ("--gpus", 0)], ids=str)
def test_two_runs_in_one_directory_neither_end_nor_judge_each_other(tmp_path, monkeypatch, options):
    monkeypatch.setattr(command, "GRACE_SECONDS", 0)
    faulty = write_script(tmp_path, FAULTY, "faulty.py")
    other = command_line("run", "--gpus", 1, "--steps", 1, "--run-dir", "shared", faulty)
    waits = "import os, time, torch\nwhile not os.path.exists('other-ended'): time.sleep(0.05)\ntime.sleep(0.5)"
    with subprocess.Popen(["sh", "-c", '"$@"; touch other-ended', "sh", *other], cwd=tmp_path):
        result = torchsan_here(tmp_path, "run", *options, "--run-dir", "shared", "--", sys.executable, "-c", waits)
    assert list(tmp_path.glob("shared/events/step-limit*"))
    assert (result.status, result.report["command_status"], result.rules) == (0, 0, [])


@pytest.mark.parametrize("number", [signal.SIGXCPU, signal.SIGRTMIN + 1])
def test_a_schedulers_notice_reaches_the_job(tmp_path, number):
    source = f"""
        import signal, sys, time  # torchsan: ignore[no/such-rule]
        signal.signal({int(number)}, lambda *_: sys.exit(99))
        print("ready", flush=True)
        time.sleep({TIMEOUT})
    """
    arguments = command_line("run", "--watch-only", write_script(tmp_path, source, prelude=""))
    with subprocess.Popen(arguments, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(number)
        assert process.wait(TIMEOUT) == 99

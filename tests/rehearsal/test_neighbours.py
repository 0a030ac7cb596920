"""A job or another rehearsal in the same folder loses nothing."""

import contextlib
import subprocess
import sys
import time

import pytest
from harness import TIMEOUT
from rehearsal.trees import FIRST_BATCH, command, needs_filter, other_file_system, tree

OBEYS = FIRST_BATCH + "import sys\nfor line in sys.stdin: exec(line); print(flush=True)"
SETTLE_SECONDS = 0.3
"""For the keeper to see that a file is closed. A write that follows sooner counts as the rehearsal's."""


@pytest.fixture(params=[pytest.param(False, marks=needs_filter), True], ids=["kernel", "python"])
def rehearsal(request, tmp_path):
    """Starts a rehearsal, and yields a function that runs a line in it."""

    @contextlib.contextmanager
    def start(*options):
        arguments = command("run", "--gpus", 1, *options, "--", sys.executable, "-c", OBEYS, only_python=request.param)
        with subprocess.Popen(arguments, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

            def run(line):
                process.stdin.write(f"{line}\n".encode())
                process.stdin.flush()
                assert process.stdout.readline()
                time.sleep(SETTLE_SECONDS)

            yield run
            process.communicate(timeout=TIMEOUT)

    return start


def save(text, name="last.pt"):
    return f"with open({name!r}, 'w') as file: file.write({text!r})"


@pytest.mark.parametrize("existed", [True, False])
@pytest.mark.parametrize("saves_again", [True, False])
def test_a_checkpoint_that_the_job_writes_meanwhile_survives(tmp_path, rehearsal, existed, saves_again):
    if existed:
        (tmp_path / "last.pt").write_text("epoch 90")
    with rehearsal() as run:
        run(save("toy"))
        (tmp_path / "last.pt").write_text("epoch 100")
        if saves_again:
            run(save("toy again"))
    assert (tmp_path / "last.pt").read_text() == "epoch 100"


def test_a_log_that_the_job_holds_open_keeps_all_its_lines(tmp_path, rehearsal):
    with open(tmp_path / "log", "w", buffering=1) as log:
        log.write("one\n")
        with rehearsal() as run:
            run("open('log', 'a').write('toy')")
            log.write("two\n")
        log.write("three\n")
    assert (tmp_path / "log").read_text() == "one\ntwo\nthree\n"


def test_an_open_log_on_another_file_system_is_not_touched(tmp_path, rehearsal):
    with other_file_system(tmp_path) as place, open(tmp_path / "log", "w", buffering=1) as log:
        log.write("one\n")
        with rehearsal("--run-dir", f"{place}/run") as run:
            run("with contextlib.suppress(OSError): open('log', 'w').write('toy')")
            log.write("two\n")
        log.write("three\n")
    assert (tmp_path / "log").read_text() == "one\ntwo\nthree\n"


def test_the_jobs_new_files_stay_even_in_a_folder_of_the_rehearsals(tmp_path, rehearsal):
    with rehearsal() as run:
        run("os.mkdir('out')")
        run(save("toy", "out/toy.pt"))
        (tmp_path / "out/real.pt").write_text("real")
    assert set(tree(tmp_path)) == {"out", "out/real.pt"}


@pytest.mark.parametrize("first_ends_first", [True, False])
def test_two_rehearsals_do_not_take_each_others_files_for_the_users(tmp_path, rehearsal, first_ends_first):
    (tmp_path / "last.pt").write_text("precious")
    before = tree(tmp_path)
    with rehearsal() as outer, rehearsal() as inner:
        for name, run in [("inner", inner), ("outer", outer)][:: 1 if first_ends_first else -1]:
            run("os.makedirs('out', exist_ok=True)")
            run(save(name))
            run(save(name, "out/new.pt"))
    assert tree(tmp_path) == before


@pytest.mark.parametrize("start", ["", "header\n"])
def test_a_log_that_both_append_to_in_turn_keeps_only_the_jobs_lines(tmp_path, rehearsal, start):
    if start:
        (tmp_path / "log").write_text(start)
    with rehearsal() as run:
        for line in "one\n", "two\n":
            run("with open('log', 'a') as file: file.write('toy')")
            with open(tmp_path / "log", "a") as log:
                log.write(line)
    assert (tmp_path / "log").read_text() == f"{start}one\ntwo\n"

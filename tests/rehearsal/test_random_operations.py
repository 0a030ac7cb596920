"""Whatever a rehearsal does to files, and however it ends, the tree afterwards equals the tree before."""

import contextlib
import os
import random
import signal
import subprocess
import sys

import psutil
import pytest
from harness import TIMEOUT
from rehearsal import vandal
from rehearsal.trees import command, needs_filter, other_file_system, tree

OPERATIONS = 80
ENDINGS = [
    "by itself",
    "ctrl-c",
    "command killed",
    "torchsan killed",
    "all killed",
    "all killed, next rehearsal",
    "kept",
]
SEEDS = range(int(os.environ.get("TORCHSAN_TEST_SEEDS", 2 * len(ENDINGS))))


def end(process, ending):
    family = psutil.Process(process.pid).children(recursive=True)
    if ending == "ctrl-c":
        os.killpg(process.pid, signal.SIGINT)
        return
    victims = {
        "command killed": [member for member in family if is_vandal(member)],
        "torchsan killed": [psutil.Process(process.pid)],
    }.get(ending, [*family, psutil.Process(process.pid)] * ending.startswith("all"))
    for victim in victims:
        with contextlib.suppress(psutil.Error):
            victim.kill()


def is_vandal(process):
    with contextlib.suppress(psutil.Error):
        return vandal.__file__ in process.cmdline()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("announcer", [pytest.param("kernel", marks=needs_filter), "python"])
def test_tree_is_as_before(tmp_path, announcer, seed):
    rng, ending, project = random.Random(seed), ENDINGS[seed % len(ENDINGS)], tmp_path / "project"
    vandal.plant(project, rng)
    before = tree(project)
    with other_file_system(tmp_path) if seed % 2 else contextlib.nullcontext(tmp_path) as place:
        options = ["--gpus", 1, "--run-dir", f"{place}/run", *["--keep-files"] * (ending == "kept")]
        script = [sys.executable, vandal.__file__, seed, OPERATIONS, *["apart"] * (announcer == "python")]
        with subprocess.Popen(
            command("run", *options, "--", *script, only_python=announcer == "python"),
            cwd=project,
            stdout=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            assert process.stdout.read(rng.randrange(OPERATIONS // 2, 2 * OPERATIONS))
            assert ending != "kept" or process.wait(TIMEOUT) is not None
            if process.poll() is None:
                end(process, ending)
            process.wait(TIMEOUT)
        assert ending != "kept" or tree(project) != before
        if ending.endswith("next rehearsal"):
            subprocess.run(command("run", "--gpus", 1, "--", "true"), cwd=project, timeout=TIMEOUT)
        elif ending in ("torchsan killed", "all killed", "kept"):
            subprocess.run(command("restore", f"{place}/run"), check=True, timeout=TIMEOUT)
        assert tree(project) == before

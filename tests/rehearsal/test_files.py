"""After a rehearsal, the user's files are as before."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from harness import TIMEOUT, torchrun, torchsan, write_script
from rehearsal.trees import FIRST_BATCH, command, needs_filter, other_file_system, tree

pytestmark = pytest.mark.cold
WRITERS = {
    "opened.txt": 'open("opened.txt", "w").write("toy")',
    "twice.txt": 'Path("twice.txt").write_text("one"); Path("twice.txt").write_text("two")',
    "saved.pt": 'torch.save(torch.ones(1).cuda(), "saved.pt")',
    "scripted.pt": 'torch.jit.save(torch.jit.script(nn.ReLU()), "scripted.pt")',
    "traced.pt": 'torch.jit.trace(nn.ReLU(), torch.ones(1)).save("traced.pt")',
    "lite.ptl": 'torch.jit.script(nn.ReLU())._save_for_lite_interpreter("lite.ptl")',
    "mapped": 'torch.from_file("mapped", shared=True, size=8, dtype=torch.uint8).zero_()',
    "trace.json": 'with torch.profiler.profile() as profile: pass\nprofile.export_chrome_trace("trace.json")',
    "array.npy": 'numpy.save("array.npy", [1])',
    "model.safetensors": 'safetensors.torch.save_file({"w": torch.ones(1).cuda()}, "model.safetensors")',
    "tokenizer.json": 'tokenizers.Tokenizer(tokenizers.models.BPE()).save("tokenizer.json")',
    "near/leaf": 'os.close(os.open("leaf", os.O_WRONLY | os.O_TRUNC, dir_fd=os.open("near", os.O_RDONLY)))',
    "removed.txt": 'os.remove("removed.txt")',
    "truncated.txt": 'os.truncate("truncated.txt", 0)',
    "replaced.txt": 'Path("new.tmp").write_text("toy"); os.replace("new.tmp", "replaced.txt")',
    "renamed.txt": 'os.rename("renamed.txt", "elsewhere.txt"); Path("elsewhere.txt").write_text("toy")',
    "tree/deep/leaf.txt": 'shutil.rmtree("tree")',
    "target.txt": 'os.symlink("target.txt", "link"); Path("link").write_text("toy")',
}
RESUMING = """
    import os
    model, start = nn.Linear(2, 1), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if os.path.exists("last.pt"):
        start = torch.load("last.pt")
    print("begins at", start)
    try:
        for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(20, 2)), start):
            model(batch).sum().backward()
            optimizer.step(), optimizer.zero_grad()
    finally:
        torch.save(step + 1, "last.pt")
"""
both_announcers = pytest.mark.parametrize("only_python", [pytest.param(False, marks=needs_filter), True])


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


def rehearse(project, source, *options, prelude=FIRST_BATCH, only_python=False, **process_options):
    """Returns the process, and the report's files by their paths in the project."""
    script, report = write_script(project.parent, source, prelude=prelude), project.parent / "report.json"
    arguments = command("run", "--gpus", 1, "--json", report, *options, script, only_python=only_python)
    process = subprocess.run(arguments, cwd=project, capture_output=True, text=True, timeout=TIMEOUT, **process_options)
    print(process.stderr)
    files = json.loads(report.read_text())["files"]
    return process, {os.path.relpath(change["path"], project): change for change in files}


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"precious {name}")
    return tree(folder)


@both_announcers
def test_every_writer_is_undone(project, only_python):
    before = plant(project, *WRITERS)
    imports = "import os, shutil, numpy, safetensors.torch, tokenizers, torch; from torch import nn"
    source = "\n".join([imports, "from pathlib import Path", *WRITERS.values()])
    process, files = rehearse(project, source, only_python=only_python)
    assert process.returncode == 0
    assert tree(project) == before
    assert {name for name in files if not name.startswith("..")} == {*WRITERS, "elsewhere.txt", "link"}
    assert Path(files["twice.txt"]["written"]).read_text() == "two"
    assert sum("what the rehearsal wrote is in" in line for line in process.stderr.splitlines()) == 1


@needs_filter
def test_other_programs_and_databases_are_undone(project):
    subprocess.run(
        [sys.executable, "-c", "import sqlite3; sqlite3.connect('db').execute('create table t (x)')"], cwd=project
    )
    before = plant(project, "a", "b", "c")
    source = """
        import sqlite3
        assert os.system("echo toy > a; rm b; mv c d; mkdir e; cp a e") == 0
        with sqlite3.connect("db") as database:
            database.execute("insert into t values (1)")
        print(open("e/a").read(), *database.execute("select * from t"))
    """
    assert rehearse(project, source)[0].stdout.split() == ["toy", "(1,)"]
    assert tree(project) == before


def test_without_the_kernel_what_another_program_changed_is_listed(project):
    plant(project, "a")
    process, files = rehearse(project, "os.system('echo toy > a')", only_python=True)
    assert files["a"]["state"] == "not-undone"
    assert "could not be undone:\n  changed a" in process.stderr


@pytest.mark.parametrize("options", [("--gpus", 0, "--steps", 3), ("--gpus", 0, "--batches", 3)], ids=str)
def test_a_run_that_is_cut_short_leaves_nothing_to_resume_from(tmp_path, options):
    result = torchsan(tmp_path, "run", *options, write_script(tmp_path, RESUMING))
    assert (result.status, [change["state"] for change in result.report["files"]]) == (0, ["undone"])
    assert not (tmp_path / "last.pt").exists()


def test_a_whole_run_on_the_cpu_is_no_rehearsal(tmp_path):
    assert torchsan(tmp_path, "run", "--gpus", 0, write_script(tmp_path, RESUMING)).report["files"] == []
    assert (tmp_path / "last.pt").exists()


def test_each_run_of_diff_starts_from_the_same_files(tmp_path):
    script = write_script(tmp_path, "\n    torch.manual_seed(0)" + RESUMING)
    result = torchsan(tmp_path, "diff", "--b", "threads=1", "--steps", 5, script)
    assert (result.status, result.stdout) == (0, "begins at 0\n" * 2)
    assert not (tmp_path / "last.pt").exists()


@pytest.mark.parametrize(
    "begin", ["next(iter(torch.utils.data.DataLoader([1])))", "torch.nn.ReLU()(torch.ones(1))"], ids=["batch", "call"]
)
def test_only_what_was_prepared_before_the_training_stays(project, begin):
    source = f"""
        import os, torch
        os.makedirs("cache/features")
        for name in "cache/download", "appended", "last.pt":
            open(name, "w").write("early")
        log = open("log", "w")
        store = torch.distributed.FileStore("store", 2)
        store.set("rank", "0")
        {begin}
        open("appended", "a").write("late")
        open("cache/features/all", "w").write("from three batches")
        os._exit(0)
    """
    plant(project, "last.pt")
    _, files = rehearse(project, source, prelude="", env={**os.environ, "XDG_CACHE_HOME": str(project / "cache")})
    assert set(tree(project)) == {"cache", "cache/download", "last.pt"}
    assert (project / "last.pt").read_text() == "precious last.pt"
    assert (files["cache/download"]["state"], files["cache/features/all"]["state"]) == ("prepared", "undone")


def test_kept_files_stay_until_they_are_restored(project, tmp_path):
    before = plant(project, "last.pt")
    source = "for name in 'last.pt', 'new': open(name, 'w').write('toy')"
    _, files = rehearse(project, source, "--keep-files", "--run-dir", tmp_path / "run")
    assert [(project / name).read_text() for name in ("last.pt", "new")] == ["toy", "toy"]
    assert Path(files["last.pt"]["original"]).read_text() == "precious last.pt"
    rehearse(project, "")
    assert (project / "new").exists()
    for _ in range(2):
        assert torchsan(tmp_path, "restore", "run").status == 0
        assert tree(project) == before


def test_restore_spares_what_has_been_written_since(project, tmp_path):
    plant(project, "last.pt")
    rehearse(project, "open('last.pt', 'w').write('toy')", "--keep-files", "--run-dir", tmp_path / "run")
    (project / "last.pt").write_text("the real job's")
    assert "another process has written these since" in torchsan(tmp_path, "restore", "run").stderr
    assert (project / "last.pt").read_text() == "the real job's"


def test_restore_refuses_what_is_not_its_own(project, tmp_path):
    rehearse(project, "open('new', 'w').write('toy')", "--keep-files", "--run-dir", tmp_path / "run")
    subprocess.run(["cp", "-r", "run", "copy"], cwd=tmp_path, check=True)
    assert [torchsan(tmp_path, "restore", name).status for name in ("copy", "project", "missing")] == [2, 2, 2]
    assert (project / "new").exists()


def test_ranks_that_race_leave_the_original(tmp_path):
    (tmp_path / "last.pt").write_text("precious")
    script = write_script(tmp_path, "for _ in range(5): torch.save(torch.ones(1), 'last.pt')")
    (change,) = torchsan(tmp_path, "run", "--gpus", 2, *torchrun(2), script).report["files"]
    assert (change["state"], (tmp_path / "last.pt").read_text()) == ("undone", "precious")


@both_announcers
@pytest.mark.parametrize("removal", ["", "os.remove('best.pt')"])
def test_hard_links_stay_links_to_the_original(project, only_python, removal):
    plant(project, "best.pt")
    os.link(project / "best.pt", project / "last.pt")
    before = tree(project)
    rehearse(project, f"open('last.pt', 'w').write('toy')\n{removal}", only_python=only_python)
    assert tree(project) == before
    assert (project / "best.pt").samefile(project / "last.pt")


@both_announcers
def test_clearing_the_folder_of_the_run_directory_loses_nothing(project, only_python):
    before = plant(project, *(f"out/{number}.pt" for number in range(50)))
    source = "import shutil; shutil.rmtree('out')"
    process, _ = rehearse(project, source, "--run-dir", "out/torchsan", only_python=only_python)
    assert (process.returncode, "choose a --run-dir outside" in process.stderr) == (4, True)
    assert before.items() <= tree(project).items()


def test_without_room_for_a_copy_the_change_is_refused_and_the_fault_is_ours(project):
    (project / "last.pt").write_bytes(bytes(200_000))
    before = tree(project)
    with other_file_system(project) as place:
        process, _ = rehearse(
            project,
            "import torch; torch.save(torch.ones(1), 'last.pt')",
            *("--run-dir", f"{place}/run"),
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (64_000, 64_000)),
        )
    assert (process.returncode, "could not keep a copy" in process.stderr) == (4, True)
    assert tree(project) == before


def test_what_is_as_before_is_not_listed(project):
    before = plant(project, "same", "helper.py")
    (project / "helper.py").write_text("")
    source = """
        import sys; sys.path.append("."); sys.dont_write_bytecode = False; import helper
        open("same", "w").write("precious same")
        os.symlink("same", "probe"); os.remove("probe")
    """
    assert rehearse(project, source)[1] == {}
    assert (set(tree(project)), tree(project)["same"]) == (set(before), before["same"])


@needs_filter
def test_signals_do_not_fail_the_scripts_calls(project):
    source = """
        import pickle, shutil, signal, torch
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        for _ in range(300):
            os.mkdir("out")
            torch.save(1, "out/draft")
            os.replace("out/draft", "out/last.pt")
            shutil.rmtree("out")
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert pickle.loads(pickle.dumps(os.remove)) is os.remove and shutil.rmtree.avoids_symlink_attacks
    """
    assert rehearse(project, source)[0].returncode == 0


def test_a_marker_does_not_outlive_the_edit_that_it_speaks_of(project):
    plant(project, "data/train.txt")
    source = """
        import os
        os.mkdir("downloads")
        for name, text in {"data/train.txt": "clean", "data/state": "done", "cleaned": "", "downloads/a": "a"}.items():
            with open(name, "w") as file:
                file.write(text)
    """
    rehearse(project, source, prelude="")
    assert set(tree(project)) == {"data", "data/train.txt", "downloads", "downloads/a"}


def test_of_a_preparation_that_failed_only_what_was_renamed_into_place_stays(project):
    source = """
        import os
        open("download.part", "w").write("whole")
        os.rename("download.part", "download")
        with open("tokens", "w") as file:
            file.write("half")
            raise RuntimeError
    """
    rehearse(project, source, prelude="")
    assert set(tree(project)) == {"download"}


def test_folders_keep_their_times(project):
    plant(project, "old/last.pt", "older/last.pt")
    for name in "old", "older":
        os.utime(project / name, (1, 1))
    rehearse(project, "open('old/last.pt', 'w').write('toy'); open('older/new.pt', 'w')")
    assert [(project / name).stat().st_mtime for name in ("old", "older")] == [1, 1]


@both_announcers
def test_a_file_that_is_written_through_a_removed_name_is_still_the_rehearsals(project, only_python):
    source = """
        import time
        file = open("draft", "wb", buffering=0)
        os.link("draft", "last.pt")
        os.remove("draft")
        open(__file__).read()
        time.sleep(0.5)
        file.write(b"toy")
    """
    rehearse(project, source, only_python=only_python)
    assert tree(project) == {}

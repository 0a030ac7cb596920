"""A rehearsal destroys nothing."""

import os
from pathlib import Path

import pytest
from harness import torchrun, torchsan, write_script

DESTRUCTIONS = {
    "opened.txt": 'open("opened.txt", "w").write("toy")',
    "twice.txt": 'Path("twice.txt").write_text("one"); Path("twice.txt").write_text("two")',
    "saved.pt": 'torch.save(torch.ones(1).cuda(), "saved.pt")',
    "scripted.pt": 'torch.jit.save(torch.jit.script(nn.ReLU()), "scripted.pt")',
    "traced.pt": 'torch.jit.trace(nn.ReLU(), torch.ones(1)).save("traced.pt")',
    "array.npy": 'numpy.save("array.npy", [1])',
    "model.safetensors": 'safetensors.torch.save_file({"w": torch.ones(1).cuda()}, "model.safetensors")',
    "removed.txt": 'os.remove("removed.txt")',
    "truncated.txt": 'os.truncate("truncated.txt", 0)',
    "replaced.txt": 'Path("new.tmp").write_text("toy"); os.replace("new.tmp", "replaced.txt")',
    "renamed.txt": 'os.rename("renamed.txt", "elsewhere.txt"); Path("elsewhere.txt").write_text("toy")',
    "tree/deep/leaf.txt": 'shutil.rmtree("tree")',
    "target.txt": 'os.symlink("target.txt", "link"); Path("link").write_text("toy")',
}


def test_every_original_is_kept_and_every_file_listed(tmp_path):
    pytest.importorskip("safetensors")
    for name in DESTRUCTIONS:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"precious {name}")
    imports = "import os, shutil, numpy, safetensors.torch; from pathlib import Path"
    write_script(tmp_path, "\n".join([imports, *DESTRUCTIONS.values(), "print(os.environ['WANDB_MODE'])"]))
    result = torchsan(tmp_path, "run", "--gpus", 1, "train.py")
    listed = {os.path.relpath(change["path"], tmp_path): change for change in result.report["files"]}
    assert (result.status, result.stdout) == (0, "disabled\n")
    assert set(listed) == {*DESTRUCTIONS, "elsewhere.txt", "link"}
    for name in DESTRUCTIONS:
        assert Path(listed[name]["original"]).read_text() == f"precious {name}"
        assert name in result.stderr


def test_ranks_that_race_keep_the_real_original(tmp_path):
    (tmp_path / "last.pt").write_text("precious")
    script = write_script(tmp_path, "for _ in range(5): torch.save(torch.ones(1), 'last.pt')")
    (change,) = torchsan(tmp_path, "run", "--gpus", 2, *torchrun(2), script).report["files"]
    assert Path(change["original"]).read_text() == "precious"


def test_file_that_cannot_be_kept_is_left_alone(tmp_path):
    (tmp_path / "last.pt").write_text("precious")
    source = """
        import os
        os.rmdir("run/originals")
        os.symlink("/dev/null", "run/originals")
        torch.save(torch.ones(1), "last.pt")
    """
    write_script(tmp_path, source)
    result = torchsan(tmp_path, "run", "--gpus", 1, "--run-dir", "run", "train.py")
    assert "could not keep a copy" in result.stderr
    assert (tmp_path / "last.pt").read_text() == "precious"


@pytest.mark.parametrize(("gpus", "env", "expected"), [(1, {"WANDB_MODE": "online"}, "online"), (0, {}, "None")])
def test_trackers_are_left_alone_on_request_and_outside_rehearsals(tmp_path, gpus, env, expected):
    write_script(tmp_path, "import os; print(os.environ.get('WANDB_MODE'))", prelude="")
    assert torchsan(tmp_path, "run", "--gpus", gpus, "train.py", env=env).stdout.strip() == expected


def test_link_that_the_run_made_and_removed_is_not_listed(tmp_path):
    write_script(tmp_path, "import os; os.symlink('train.py', 'probe'); os.remove('probe')", prelude="")
    assert torchsan(tmp_path, "run", "--gpus", 1, "train.py").report["files"] == []


def test_caches_and_unchanged_files_are_not_listed(tmp_path):
    (tmp_path / "cache").mkdir()
    for name, content in {"cache/lock": "", "cache/last.pt": "precious", "same": "new"}.items():
        (tmp_path / name).write_text(content)
    source = "for name in 'cache/lock', 'cache/last.pt', 'cache/blob', 'same', 'log': open(name, 'w').write('new')"
    write_script(tmp_path, source, prelude="")
    result = torchsan(tmp_path, "run", "--gpus", 1, "train.py", env={"HF_HOME": str(tmp_path / "cache")})
    assert [os.path.relpath(change["path"], tmp_path) for change in result.report["files"]] == ["cache/last.pt", "log"]

"""What holds for every service: the patches come off, the list is short, and other code is left alone."""

import subprocess
import sys

from harness import write_script

FAKE_TRACKER = """
    import os, urllib.request

    def post(path):
        return urllib.request.urlopen(os.environ["MOCK"] + path, b"{}").read()

    def init(project=None, mode=None):
        return mode or os.environ.get("WANDB_MODE")

    def call(function):
        return function()
"""


def test_release_undoes_all_for_libraries_imported_before(service):
    service.answers["POST /api/repos/create"] = {"url": f"{service.address}/lab/model"}
    told = service.run("""
        release()
        from huggingface_hub import create_repo, hf_api

        before = list(sys.meta_path), dict(os.environ), dict(vars(hf_api)), dict(vars(hf_api.HfApi))
        outer, inner = hold_uploads(tell, "held"), hold_uploads(lambda *_: 1 / 0, "held")
        create_repo("lab/first")
        inner()
        create_repo("lab/second")
        outer()
        assert before == (sys.meta_path, os.environ, vars(hf_api), vars(hf_api.HfApi))
        create_repo("lab/model")
    """)
    assert told == [f"Hugging Face Hub: the creation of lab/{name}" for name in ("first", "second")]
    assert ["model" in request for request in service.writes] == [True]


def test_the_list_is_bounded(service):
    told = service.run("""
        from huggingface_hub import create_repo

        for index in range(100):
            create_repo(f"lab/model{index // 2}")
    """)
    assert (len(set(told)), len(told), told[-1]) == (21, 21, "Hugging Face Hub: further uploads")


def test_an_unknown_version_of_a_tracker_is_held_and_the_scripts_own_requests_are_not(service, tmp_path):
    write_script(tmp_path, FAKE_TRACKER, "wandb.py", prelude="")
    service.answers["POST"] = b"real"
    told = service.run("""
        import urllib.request, wandb

        assert wandb.init("toys", "online") == wandb.init(mode="online") == "disabled"
        assert wandb.post("/hooks/secret") != b"real" == wandb.post("/runs/search")
        assert wandb.call(lambda: urllib.request.urlopen(ADDRESS + "/mine", b"").read()) == b"real"
        urllib.request.urlopen(ADDRESS + "/api/models/lab/model/commit/main", b"")
    """)
    assert [request.split()[1] for request in service.writes] == ["/runs/search", "/mine"]
    assert (told[0], len(told)) == ("Weights & Biases: a run in the project toys", 4)
    assert "secret" not in str(told)


def test_a_module_that_only_has_a_trackers_name_still_imports(service, tmp_path, capfd):
    names = ["clearml", "comet_ml", "mlflow", "neptune", "neptune_scale", "swanlab", "trackio", "wandb"]
    for name in names:
        (tmp_path / f"{name}.py").write_text("init = start = Task = Run = 1")
    service.run(f"import {', '.join(names)}", MLFLOW_TRACKING_URI="")
    assert capfd.readouterr().err == ""


def test_holding_imports_little():
    source = "import sys, torchsan.uploads as uploads; uploads.hold_uploads(print, 'held'); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True).stdout.split()
    assert {"torch", "inspect", "urllib.request", "torchsan.uploads.hub"}.isdisjoint(imported)

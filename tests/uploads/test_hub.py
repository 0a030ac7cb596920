"""No write reaches the Hugging Face Hub, the script goes on, and reads work."""

import sys

from harness import torchsan, write_script
from mock_service import needs

TRAINER = """
    import subprocess, sys
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

    sizes = dict(vocab_size=8, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
    model = BertForSequenceClassification(BertConfig(**sizes))
    arguments = TrainingArguments(
        "out", max_steps=2, save_steps=1, push_to_hub=True, hub_strategy="checkpoint", report_to="none"
    )
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": [1, 2], "labels": 0}] * 16)
    trainer.train()
    trainer.push_to_hub()
    model.push_to_hub("lab/model", revision="trial")
    subprocess.run([sys.executable, "-m", "huggingface_hub.cli.hf", "upload", "lab/cli", "train.py"], check=True)
"""


def test_a_rehearsal_pushes_nothing_and_lists_it(service, tmp_path):
    service.answers["GET /api/whoami"] = {"name": "ada"}
    result = torchsan(tmp_path, "run", "--gpus", 1, write_script(tmp_path, TRAINER), env=service.environment)
    assert (result.status, service.writes) == (0, [])
    held = [upload["what"] for upload in result.report["uploads"]]
    assert {"the creation of ada/out", "a new branch of lab/model", "a commit of 1 file to lab/cli"} <= set(held)
    assert any(what.endswith("files to ada/out") for what in held)
    assert "Hugging Face Hub: the creation of ada/out" in result.stderr


def test_uploads_can_be_allowed(service, tmp_path):
    service.answers["POST /api/repos/create"] = {"url": f"{service.address}/lab/model"}
    script = write_script(tmp_path, "import huggingface_hub; huggingface_hub.create_repo('lab/model')", prelude="")
    command = ["run", "--gpus", 1, "--allow-uploads", "--", sys.executable, script]
    result = torchsan(tmp_path, *command, env=service.environment)
    assert (len(service.writes), result.report["uploads"]) == (1, [])


def test_every_kind_of_write_is_held(service):
    told = service.run("""
        import io, pathlib
        from huggingface_hub import CommitScheduler, HfApi, HfFileSystem, ModelCard

        folder = pathlib.Path("folder")
        folder.mkdir()
        (folder / "weights.bin").write_bytes(bytes(20_000_000))
        (folder / "README.md").write_text("# A model")
        (folder / "empty").touch()
        api = HfApi()
        assert api.create_repo("lab/data", repo_type="dataset").repo_type == "dataset"
        assert api.create_repo("lab/model").repo_id == "lab/model"
        assert api.list_repo_files("lab/model") == [] and api.repo_info("lab/model").sha
        assert not api.file_exists("lab/model", "weights.bin")
        assert api.upload_folder(repo_id="lab/model", folder_path=folder, delete_patterns="*").oid
        commit = api.upload_file(path_or_fileobj=io.BytesIO(b"1"), path_in_repo="a", repo_id="lab/pr", create_pr=True)
        assert commit.pr_revision
        assert api.create_pull_request("lab/pr", "Title").git_reference
        api.create_branch("lab/model", branch="trial")
        api.create_tag("lab/model", tag="v1")
        api.delete_tag("lab/model", tag="v0")
        api.delete_file("old", "lab/old")
        api.update_repo_settings("lab/model", private=False)
        api.super_squash_history("lab/model")
        api.move_repo("lab/old", "lab/new")
        api.delete_repo("lab/old")
        api.add_collection_item(api.create_collection("Best", namespace="lab").slug, "lab/model", "model")
        ModelCard("# A model").push_to_hub("lab/card")
        with HfFileSystem().open("datasets/lab/data/rows.csv", "w") as file:
            file.write("1,2")
        CommitScheduler(repo_id="lab/logs", folder_path=folder).trigger().result()
        if hasattr(api, "upload_large_folder"):
            api.upload_large_folder("lab/large", folder, repo_type="model", print_report=False)
        if hasattr(api, "create_bucket"):
            api.batch_bucket_files(api.create_bucket("lab/bucket").bucket_id, add=[(b"1", "a")])
    """)
    assert [request for request in service.writes if "/paths-info/" not in request] == []
    expected = ["a commit of 3 files to lab/model", "a change to lab/model (settings)", "the deletion of lab/old"]
    assert {f"Hugging Face Hub: {what}" for what in expected} <= set(told)


def test_reads_work_also_by_post_and_after_a_write(service):
    service.answers["(GET|HEAD) /lab/model/resolve/"] = b"real weights"
    service.answers["POST /api/models/lab/model/paths-info"] = [{"type": "file", "path": "a", "size": 1, "oid": "1"}]
    service.answers["POST /v1/chat"] = {"choices": [], "id": "answer"}
    service.run("""
        import huggingface_hub as hub

        hub.upload_file(path_or_fileobj=b"toy weights", path_in_repo="a", repo_id="lab/model")
        assert open(hub.hf_hub_download("lab/model", "a")).read() == "real weights"
        assert hub.get_paths_info("lab/model", "a")[0].size == 1
        assert not hub.repo_exists("lab/other")
        assert hub.InferenceClient(base_url=ADDRESS).chat_completion([]).id == "answer"
    """)
    assert len(service.writes) == 2


def test_a_native_upload_is_refused(service):
    told = service.run("""
        import hf_xet, pytest

        with pytest.raises(PermissionError, match="--allow-uploads"):
            hf_xet.upload_bytes([b"1"], ADDRESS, None, None, None, "model")
    """)
    assert (len(told), service.requests) == (1, [])


@needs("datasets")
def test_a_dataset_is_held(service):
    told = service.run("""
        from datasets import Dataset, DatasetDict

        rows = Dataset.from_dict({"x": [1, 2]})
        rows.push_to_hub("lab/rows")
        DatasetDict(train=rows, test=rows).push_to_hub("lab/splits", revision="trial")
    """)
    assert [request for request in service.writes if "/paths-info/" not in request] == []
    assert "Hugging Face Hub: a commit of 2 files to lab/rows" in told

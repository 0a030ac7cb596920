"""No tracker sends a run, whatever the script asks for. The tests run the real clients that are installed."""

import pytest
from harness import torchsan, write_script
from mock_service import needs

FRAMEWORKS = """
    import os, sys, accelerate, lightning, transformers
    from lightning.pytorch.loggers import MLFlowLogger, WandbLogger

    for logger in MLFlowLogger(tracking_uri=os.environ["MOCK"]), WandbLogger(project="lightning", mode="online"):
        logger.log_hyperparams({"rate": 0.1})
        logger.log_metrics({"loss": 1.0}, step=0)
        logger.finalize("success")

    accelerator = accelerate.Accelerator(log_with=["mlflow", "wandb"])
    accelerator.init_trackers("accelerate", {"rate": 0.1}, {"wandb": {"mode": "online"}})
    accelerator.log({"loss": 1.0}, step=0)
    accelerator.end_training()

    sizes = dict(vocab_size=8, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
    arguments = transformers.TrainingArguments("out", max_steps=2, logging_steps=1, report_to=["mlflow", "wandb"])
    transformers.Trainer(model, arguments, train_dataset=[{"input_ids": [1, 2], "labels": 0}] * 16).train()
"""


@needs("mlflow")
@needs("wandb")
def test_frameworks_log_nothing_in_a_rehearsal(service, tmp_path):
    variables = {"WANDB_MODE": "online", "WANDB_LOG_MODEL": "end"}
    script = write_script(tmp_path, FRAMEWORKS)
    result = torchsan(tmp_path, "run", "--gpus", 1, script, env=service.environment | variables)
    assert result.status == 0
    assert [request for request in service.writes if "/search " not in request] == []
    assert {upload["service"] for upload in result.report["uploads"]} == {"MLflow", "Weights & Biases"}


@needs("wandb")
def test_wandb_runs_and_sweeps_are_held(service):
    source = """
        import wandb

        assert wandb.login(key="k" * 40)
        for arguments in {}, {"mode": "online"}, {"settings": wandb.Settings(mode="online")}:
            with wandb.init(project="toys", config={"rate": 0.1}, **arguments) as run:
                wandb.log({"loss": run.config.rate})
                artifact = wandb.Artifact("model", "model")
                artifact.add_file("train.py")
                run.log_artifact(artifact).wait()
                artifact.wait()
                wandb.log_model("train.py")

        rates = []
        sweep = wandb.sweep({"method": "grid", "parameters": {"rate": {"values": [3, 4]}}})
        wandb.agent(sweep, lambda: rates.append(wandb.init(project="toys").config.rate))
        assert rates == [3]
    """
    told = service.run(source, WANDB_MODE="online")
    assert service.requests == []
    held = ["a run in the project toys", "a sweep", "the trials of a sweep"]
    assert told == [f"Weights & Biases: {what}" for what in held]


@needs("wandb")
def test_wandb_reads_reach_the_server_and_changes_do_not(service):
    run = {"id": "1", "name": "old", "state": "finished", "config": "{}", "tags": [], "sweepName": None}
    run["summaryMetrics"] = "{}"
    run |= dict.fromkeys(["description", "notes", "displayName", "group", "jobType"]) | {"user": {}}
    viewer = {"id": "1", "entity": "lab", "username": "ada"}
    service.answers["POST /graphql .*(?i:viewer)"] = {"data": {"viewer": viewer}}
    service.answers["POST /graphql .*query (Get)?Run"] = {"data": {"project": {"run": run}}}
    service.answers["POST /graphql"] = {"data": {"project": None, "RunType": {"fields": []}}}
    source = """
        import pytest, wandb

        wandb.login(key="k" * 40)
        wandb.init(entity="lab", project="toys")
        with pytest.raises(wandb.CommError):  # The mock has no artifacts.
            wandb.use_artifact("corpus:v3")
        old = wandb.Api().run("lab/toys/old")
        assert old.state == "finished"
        old.summary.update({"score": 1})
        old.update()
        old.upload_file("train.py")
        old.delete()
    """
    told = service.run(source, WANDB_MODE="disabled")
    assert any("corpus:v3" in request for request in service.requests)
    assert not any("mutation" in request for request in service.requests)
    assert told[1:] == ["Weights & Biases: a change to an earlier run", "Weights & Biases: a request that writes"]


@needs("mlflow")
def test_mlflow_writes_locally_and_reads_from_the_server(service):
    api = "GET /api/2.0/mlflow"
    info = {"run_id": "old", "run_uuid": "old", "experiment_id": "7", "lifecycle_stage": "active", "status": "FINISHED"}
    run = {"info": {**info, "artifact_uri": "mlflow-artifacts:/7/old"}}
    experiment = {"experiment_id": "7", "name": "team", "lifecycle_stage": "active"}
    service.answers = {
        f"{api}/experiments/get.*=(team|7)": {"experiment": experiment},
        f"{api}/runs/get.*=old": {"run": run},
        f"{api}/registered-models/get": {"registered_model": {"name": "best"}},
        f"{api}/model-versions/get-download-uri": {"artifact_uri": "mlflow-artifacts:/7/old/weights"},
        f"{api}-artifacts/artifacts/7/old/weights": b"real weights",
        f"{api}-artifacts/artifacts\\?": {},
        "POST /api/2.0/mlflow/runs/search": {"runs": [run]},
        "POST /api/2.0/mlflow/logged-models/search": {},
    }
    source = """
        import mlflow, pytest

        mlflow.set_tracking_uri(ADDRESS)
        client = mlflow.MlflowClient()
        for experiment in "new", "team":
            mlflow.set_experiment(experiment)
            with mlflow.start_run() as run:
                mlflow.log_params({"rate": 0.1})
                mlflow.log_metric("loss", 1.0, synchronous=False)
                mlflow.log_artifact("train.py")
                with pytest.raises(mlflow.MlflowException):
                    mlflow.log_param("rate", 0.2)
            assert client.get_run(run.info.run_id).data.params == {"rate": "0.1"}
            assert mlflow.artifacts.load_text(f"runs:/{run.info.run_id}/train.py")

        with mlflow.start_run(run_id=client.search_runs(["7"])[0].info.run_id):
            mlflow.log_metric("loss", 1.0)
            mlflow.log_artifact("train.py")
        assert mlflow.artifacts.load_text("runs:/old/weights") == "real weights"
        assert client.get_model_version_download_uri("best", "3").endswith("old/weights")

        version = mlflow.register_model(run.info.artifact_uri, "best").version
        client.set_registered_model_alias("best", "champion", version)
        client.delete_run("old")
    """
    told = service.run(source, MLFLOW_TRACKING_URI="")
    assert [request for request in service.writes if "/search " not in request] == []
    assert {"MLflow: a run", "MLflow: artifacts", "MLflow: a change to the model registry"} <= set(told)


@needs("mlflow")
@pytest.mark.parametrize("writer", ["MLflow's queue", "a thread", "a process"])
def test_mlflow_reads_no_half_written_metric(service, writer):
    source = f"""
        import mlflow, multiprocessing, threading, time
        from mlflow.store.tracking import file_store

        def append_slowly(path, line):
            with open(path, "a") as file:
                opened.set()
                time.sleep(0.3)
                file.write(line)

        forks = multiprocessing.get_context("fork")
        opened, file_store.append_to = forks.Event(), append_slowly
        client = mlflow.MlflowClient(ADDRESS)
        run = client.create_run("0").info.run_id
        if {writer!r} == "MLflow's queue":
            client.log_metric(run, "loss", 1.0, synchronous=False)
        else:
            kind = threading.Thread if {writer!r} == "a thread" else forks.Process
            kind(target=client.log_metric, args=(run, "loss", 1.0)).start()
        assert opened.wait(60)
        assert client.get_run(run).data.metrics == {{"loss": 1.0}}
        client.set_terminated(run)
    """
    assert "MLflow: a run" in service.run(source, MLFLOW_TRACKING_URI="")


@needs("mlflow")
@needs("alembic")
def test_mlflow_leaves_a_database_without_runs(service):
    source = """
        import mlflow, sqlite3

        mlflow.set_experiment("new")
        with mlflow.start_run():
            mlflow.log_metric("loss", 1.0)
        assert sqlite3.connect("team.db").execute("select * from runs").fetchall() == []
    """
    assert "MLflow: a run" in service.run(source, MLFLOW_TRACKING_URI="sqlite:///team.db")


def test_an_unknown_mlflow_gets_a_local_uri(service, tmp_path):
    (tmp_path / "mlflow.py").write_text("def set_tracking_uri(uri): return uri")
    told = service.run("""
        import mlflow

        assert mlflow.set_tracking_uri(ADDRESS) == os.environ["MLFLOW_TRACKING_URI"] != ADDRESS
    """)
    assert told == ["MLflow: a run"]


OTHERS = {
    "clearml": """
        from clearml.utilities.check_updates import CheckPackageUpdates

        CheckPackageUpdates.check_new_package_available = lambda **_: None  # It has no switch, and a fixed address.
        clearml.Task.set_offline(False)
        task = clearml.Task.init("toys", "trial", output_uri=ADDRESS)
        task.execute_remotely("gpus")
        task.get_logger().report_scalar("loss", "train", 1.0, 0)
        task.upload_artifact("script", "train.py")
        task.close()
    """,
    "comet_ml": """
        comet_ml.env_logging.get_env_cloud_details = lambda: None  # It would ask the cloud providers' addresses.
        comet_ml.experiment.get_env_cloud_details = lambda: None
        for experiment in (
            lambda: comet_ml.Experiment("key", "toys"),
            lambda: comet_ml.ExistingExperiment("key", "a" * 32),
            lambda: comet_ml.start("key", project="toys", online=True),
        ):
            experiment = experiment()
            experiment.log_metric("loss", 1.0)
            experiment.log_model("model", "train.py")
            experiment.log_artifact(comet_ml.Artifact("data", "dataset"))
            experiment.end()
    """,
    "neptune": """
        for start in neptune.init_run, neptune.Run:
            with start(project="toys", mode="async") as run:
                run["loss"].append(1.0)
                run["model"].upload("train.py")
    """,
    "neptune_scale": """
        with neptune_scale.Run(project="toys/lab", run_id="trial", mode="async") as run:
            run.log_metrics({"loss": 1.0}, step=0)
    """,
    "swanlab": """
        swanlab.login("key")
        swanlab.init(project="toys", mode="cloud")
        swanlab.log({"loss": 1.0})
        swanlab.finish()
    """,
    "trackio": """
        os.environ["TRACKIO_SERVER_URL"] = ADDRESS
        for arguments in {}, {"space_id": "lab/board"}:
            trackio.init("toys", **arguments)
            trackio.log({"loss": 1.0})
            trackio.alert("Loss", webhook_url=ADDRESS)
            trackio.finish()
        trackio.sync("toys", "lab/board")
    """,
}


@pytest.mark.parametrize("library", [pytest.param(library, marks=needs(library)) for library in OTHERS])
def test_other_trackers_send_nothing(service, library):
    told = service.run(f"\n        import {library}{OTHERS[library]}")
    assert [request for request in service.requests if not request.startswith("GET /api/whoami")] == []
    assert "a run in the project toys" in told[0]

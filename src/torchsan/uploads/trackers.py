"""Put the trackers that need little care in a mode that sends nothing."""

import os
from typing import Any

from torchsan.uploads.hold import CaughtCall, Hold

SERVICES = {
    "clearml": "ClearML",
    "comet_ml": "Comet",
    "mlflow": "MLflow",
    "neptune": "Neptune",
    "neptune_scale": "Neptune",
    "swanlab": "SwanLab",
    "trackio": "Trackio",
    "wandb": "Weights & Biases",
}
LOCAL_MODES = ("disabled", "offline", "dryrun", "local", "debug", "read-only")


def tell_run(hold: Hold, library: str, project: object = None) -> None:
    hold.report(
        SERVICES[library], f"a run in the project {project}" if project and isinstance(project, str) else "a run"
    )


def patch_clearml(hold: Hold, clearml: Any) -> None:
    def init(call: CaughtCall) -> Any:
        tell_run(hold, "clearml", call["project_name"])
        return call.proceed()

    task = getattr(clearml, "Task", None)
    if task and hasattr(task, "set_offline") and not (hasattr(task, "is_offline") and task.is_offline()):
        hold.set_variable("CLEARML_OFFLINE_MODE", "1")
        task.set_offline(True)
        hold.on_undo(lambda: _leave_offline(task))
    hold.wrap(task, "set_offline", lambda _: None)
    hold.wrap(task, "init", init)
    hold.skip(task, "execute_remotely enqueue", "ClearML", "a task for a queue")


def _leave_offline(task: Any) -> None:
    if task.current_task() is None:  # An open task cannot go online.
        task.set_offline(False)


def patch_comet(hold: Hold, comet: Any) -> None:
    def keep_key(call: CaughtCall) -> None:
        if call["api_key"]:  # For downloads.
            hold.set_variable("COMET_API_KEY", call["api_key"])

    def start(call: CaughtCall) -> Any:
        if call["online"] is not False:
            tell_run(hold, "comet_ml", call["project_name"] or call["project"])
        keep_key(call)
        return call.proceed(online=False)

    def experiment(call: CaughtCall) -> Any:
        if not call["disabled"]:
            tell_run(hold, "comet_ml", call["project_name"])
        keep_key(call)
        return call.proceed(disabled=True)

    def get_artifact(call: CaughtCall) -> Any:
        """Download through the API client, since a disabled or offline experiment raises."""
        api, (path, _, label) = comet.API(), call["artifact_name"].partition(":")
        workspace, _, name = path.rpartition("/")
        workspace = call["workspace"] or workspace or call.args[0].workspace or api.get_default_workspace()
        label = call["version_or_alias"] or label or "latest"
        return api.get_artifact(workspace, name, **{"version" if label[0].isdigit() else "alias": label})

    hold.wrap(comet, "start", start)
    hold.wrap(comet, "Experiment", experiment)
    hold.wrap(comet, "Experiment.get_artifact", get_artifact)
    if hasattr(comet, "OfflineExperiment") and hasattr(comet.Experiment, "get_artifact"):
        hold.set(comet.OfflineExperiment, "get_artifact", comet.Experiment.get_artifact)
    hold.skip(comet, "Experiment.log_artifact OfflineExperiment.log_artifact", "Comet", "an artifact")


def patch_neptune(hold: Hold, neptune: Any) -> None:
    def connect(call: CaughtCall, is_new: bool) -> Any:
        if call["mode"] in LOCAL_MODES:
            return call.proceed()
        tell_run(hold, "neptune", call["project"])
        return call.proceed(mode="debug" if is_new else "read-only")  # What exists can then still be downloaded.

    # In Neptune 1 these are classes, which are also exported as `Run`, `Model` and so on.
    hold.wrap(neptune, "init_run init_model init_model_version", lambda call: connect(call, not call["with_id"]))
    hold.wrap(neptune, "init_project", lambda call: connect(call, is_new=False))


def patch_neptune_scale(hold: Hold, neptune: Any) -> None:
    hold.wrap(neptune, "Run", lambda call: _disabled(hold, "neptune_scale", call))


def patch_swanlab(hold: Hold, swanlab: Any) -> None:
    hold.wrap(swanlab, "init", lambda call: _disabled(hold, "swanlab", call))
    hold.wrap(swanlab, "login", lambda _: True)
    hold.skip(swanlab, "sync", "SwanLab", "stored runs")


def _disabled(hold: Hold, library: str, call: CaughtCall) -> Any:
    if call["mode"] not in LOCAL_MODES:
        tell_run(hold, library, call["project"])
    return call.proceed(mode="disabled")


def patch_trackio(hold: Hold, trackio: Any) -> None:
    """Keep runs in Trackio's local database, which is its default."""

    def init(call: CaughtCall) -> Any:
        places = ("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url")
        if any(call[place] or os.environ.get(f"TRACKIO_{place.upper()}") for place in places):
            tell_run(hold, "trackio", call["project"])
        for place in places:
            hold.set_variable(f"TRACKIO_{place.upper()}", None)
        return call.proceed(**{place: None for place in places if call[place]})

    def sync(call: CaughtCall) -> Any:
        hold.report("Trackio", "a copy of a project for a Space")
        return call["new_space_id"] or call["space_id"] or "held/back"

    hold.wrap(trackio, "init", init)
    hold.wrap(trackio, "sync freeze", sync)

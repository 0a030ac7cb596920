"""Disable Weights & Biases runs, and keep their downloads working."""

import json
import os
import re
from typing import Any

from torchsan.uploads.hold import CaughtCall, Hold
from torchsan.uploads.trackers import LOCAL_MODES, SERVICES, tell_run

WANDB = SERVICES["wandb"]
# The requests to W&B's helper process that change nothing on the server, apart from GraphQL queries.
READS = re.compile(r"read_|download_|features_|auth_|open_telemetry_")


def patch(hold: Hold, wandb: Any) -> None:
    sweeps: dict[str, Any] = {}
    trial: dict[str, Any] = {}

    def init(call: CaughtCall) -> Any:
        settings = call["settings"]
        mode = call["mode"] or (settings.get("mode") if isinstance(settings, dict) else getattr(settings, "mode", None))
        if (mode or os.environ.get("WANDB_MODE")) not in ("offline", "dryrun") and mode not in LOCAL_MODES:
            tell_run(hold, "wandb", call["project"] or os.environ.get("WANDB_PROJECT"))
        run = call.proceed(mode="disabled")  # This argument beats `settings` and the environment.
        if trial:
            run.config.update(trial, allow_val_change=True)
        if hasattr(run, "use_artifact") and hasattr(wandb, "Api"):
            _restore_downloads(hold, wandb, run, {name: call[name] for name in ("entity", "project") if call[name]})
        return run

    def login(call: CaughtCall) -> bool:
        """Keep the key for downloads. The real function would prompt for one, and store it in `~/.netrc`."""
        for name, variable in ("key", "WANDB_API_KEY"), ("host", "WANDB_BASE_URL"):
            if call[name]:
                hold.set_variable(variable, call[name])
        return True

    def sweep(call: CaughtCall) -> str:
        hold.report(WANDB, "a sweep")
        name = f"held{len(sweeps)}"
        sweeps[name] = call["sweep"]() if callable(call["sweep"]) else call["sweep"]
        return name

    def agent(call: CaughtCall) -> None:
        """Run one trial here. A real agent would use up the trials of the real sweep."""
        hold.report(WANDB, "the trials of a sweep")
        if call["function"]:
            path = "/".join(filter(None, [call["entity"], call["project"], call["sweep_id"]]))
            trial.update(_first_values(sweeps.get(path.rpartition("/")[2]) or wandb.Api().sweep(path).config))
            try:
                call["function"]()
            finally:
                trial.clear()

    hold.wrap(wandb, "init sdk.init sdk.wandb_init.init", init)
    hold.wrap(wandb, "login", login)
    hold.wrap(wandb, "sweep", sweep)
    hold.wrap(wandb, "agent", agent)
    hold.wrap(wandb, "Artifact.wait", lambda call: call.args[0])
    hold.skip(wandb, "Artifact.save Artifact.link", WANDB, "an artifact")


def _first_values(sweep: dict[str, Any]) -> dict[str, Any]:
    def first(choice: dict[str, Any]) -> Any:
        if "parameters" in choice:
            return _first_values(choice)
        return (
            choice["values"][0] if "values" in choice else choice.get("value", choice.get("min", choice.get("mu", 0)))
        )

    return {name: first(choice) for name, choice in sweep.get("parameters", {}).items()}


def _restore_downloads(hold: Hold, wandb: Any, run: Any, project: dict[str, str]) -> None:
    """Download through the public API. A disabled run returns None, and leaves some of `wandb`'s functions raising."""

    def use_artifact(artifact_or_name: Any, type: str | None = None, *_: Any, **__: Any) -> Any:
        is_name = isinstance(artifact_or_name, str)
        return wandb.Api(project).artifact(artifact_or_name, type) if is_name else artifact_or_name

    def use_model(name: str) -> str:
        folder = use_artifact(name).download()
        files = os.listdir(folder)
        return str(os.path.join(folder, files[0]) if len(files) == 1 else folder)

    def restore(name: str, run_path: str | None = None, replace: bool = False, root: str | None = None) -> Any:
        file = wandb.Api(project).run(run_path or run.id).file(name)
        return file.download(root or run.dir, replace=replace, exist_ok=True)

    run.use_artifact, run.use_model, run.restore = use_artifact, use_model, restore
    for name in "use_artifact", "use_model", "restore", "log_model", "link_model", "mark_preempting":
        if hasattr(run, name):
            hold.set(wandb, name, getattr(run, name))


def patch_api(hold: Hold, module: Any) -> None:
    """Hold the writes of `wandb.Api`, where they go through the helper process and not through `requests`."""

    def send(call: CaughtCall) -> Any:
        request = call["request"]
        query = request.graphql_request.query
        kind = next((field.name for field, _ in request.ListFields() if field.name != "api_id"), "")
        mutation = re.search(r"^\s*mutation\b[^{]*\{\s*(\w+)", query, re.MULTILINE)
        if READS.match(kind) or (query and not mutation):
            return call.proceed()
        hold.report(WANDB, "a request that writes")
        response = module.ApiResponse()
        response.graphql_response.data_json = json.dumps({mutation[1]: None} if mutation else {})
        return response

    hold.wrap(module, "ServiceApi.send_api_request", send)


def patch_earlier_runs(hold: Hold, module: Any) -> None:
    """Skip the common edits through `wandb.Api`, which would raise on the empty answer to a held request."""
    hold.skip(module, "Run.update Run.upload_file HTTPSummary._write", WANDB, "a change to an earlier run")


def patch_sync_command(hold: Hold, cli: Any) -> None:
    hold.skip(cli, "sync.callback", WANDB, "stored runs")

"""Send MLflow's writes to a local folder, and leave its reads with the real server or database."""

import contextlib
import fcntl
import functools
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

from torchsan.uploads.hold import CaughtCall, Hold

# Processes that have this variable in common see each other's runs.
FOLDER_VARIABLE = "TORCHSAN_MLFLOW_FOLDER"
READS = re.compile(r"_?(get(?!_or_)|search|list|load|batch_get|query|calculate|supports|validate)_")
BOOKKEEPING = re.compile(r"_|(end|flush|shut_down)_async")
ARTIFACT_WRITES = ("log_artifact", "log_artifacts", "delete_artifacts", "upload_trace_data", "upload_attachment")
_lock_holders: set[tuple[int, int]] = set()  # Process and thread.


def patch(hold: Hold, mlflow: Any) -> None:
    tracking = sys.modules.get("mlflow.tracking._tracking_service.registry")
    if tracking is None:
        _redirect(hold, mlflow)
        return
    hold.wrap(tracking, "TrackingStoreRegistry.get_store", _stand_in_for(hold, "tracking"))
    models = sys.modules.get("mlflow.tracking._model_registry.registry")
    hold.wrap(models, "ModelRegistryStoreRegistry.get_store", _stand_in_for(hold, "model_registry"))

    def get_repository(call: CaughtCall) -> Any:
        """Hold the artifacts of runs that exist already. Those of new runs are in the local folder."""
        repository = call.proceed()
        if not re.match(r"(Local|Runs)Artifact", type(repository).__name__):  # The second only forwards.
            for name in ARTIFACT_WRITES:
                setattr(repository, name, lambda *_, **__: hold.report("MLflow", "artifacts"))
        return repository

    artifacts = sys.modules.get("mlflow.store.artifact.artifact_repository_registry")
    hold.wrap(artifacts, "ArtifactRepositoryRegistry.get_artifact_repository", get_repository)


def _redirect(hold: Hold, mlflow: Any) -> None:
    """Replace the tracking URI, in an MLflow whose stores we cannot find. Reads then miss the server too."""

    def local_uri() -> str:
        hold.report("MLflow", "a run")
        return f"file://{_folder(hold)}"

    if os.environ.get("MLFLOW_TRACKING_URI"):
        hold.set_variable("MLFLOW_TRACKING_URI", local_uri())
    hold.wrap(mlflow, "set_tracking_uri", lambda call: call.function(local_uri()))
    hold.wrap(mlflow, "MlflowClient tracking.MlflowClient", lambda call: call.proceed(tracking_uri=local_uri()))


def _folder(hold: Hold) -> str:
    if FOLDER_VARIABLE not in os.environ:
        os.makedirs(hold.folder, exist_ok=True)
        hold.set_variable(FOLDER_VARIABLE, tempfile.mkdtemp(prefix="mlflow-", dir=hold.folder))
    return os.environ[FOLDER_VARIABLE]


@contextlib.contextmanager
def _locked(hold: Hold) -> Iterator[None]:
    """Keep other threads and processes out of the local folder.

    A server shows a write whole or not at all. MLflow's file store fails on a file that is half written.
    """
    holder = os.getpid(), threading.get_ident()
    if holder in _lock_holders:
        yield
        return
    folder = os.open(_folder(hold), os.O_RDONLY)
    try:
        _lock_holders.add(holder)
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(folder, fcntl.LOCK_UN)  # Closing would leave it to a child that was forked meanwhile.
        _lock_holders.remove(holder)
        os.close(folder)


def _stand_in_for(hold: Hold, kind: str) -> Any:
    @functools.cache
    def local_store() -> Any:
        hold.set_variable("MLFLOW_ALLOW_FILE_STORE", "true")
        module = __import__(f"mlflow.store.{kind}.file_store", fromlist=["FileStore"])

        class LocalStore(module.FileStore):  # type: ignore[name-defined,misc]
            def log_batch(self, *args: Any, **kwargs: Any) -> Any:
                with _locked(hold):  # The threads that log in the background call this directly.
                    return super().log_batch(*args, **kwargs)

        with _locked(hold):
            return LocalStore(os.path.join(_folder(hold), kind))

    def get_store(call: CaughtCall) -> Any:
        real = call.proceed()
        return real if type(real).__name__ == "FileStore" else StandInStore(hold, real, local_store())

    return get_store


class StandInStore:
    """Writes to the local store, and reads from both. A method that is not known to read counts as a write."""

    def __init__(self, hold: Hold, real: Any, local: Any) -> None:
        self._hold, self._real, self._local = hold, real, local

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_real":  # While it is being copied.
            raise AttributeError(name)
        value = getattr(self._real, name)
        return functools.partial(self._read if READS.match(name) else self._write, name) if callable(value) else value

    def _read(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Return the first result that is not empty. A search is for earlier runs, so it asks the real store first."""
        stores = (self._real, self._local) if "search" in name else (self._local, self._real)
        empty, failure = [], None
        for store in stores:
            try:
                with _locked(self._hold) if store is self._local else contextlib.nullcontext():
                    result = getattr(store, name)(*args, **kwargs)
                if result:
                    return result
                empty.append(result)
            except Exception as error:
                failure = error if store is self._real else failure
        # A new run begins by looking up its experiment, and needs no server.
        if failure and not (empty and (_is_missing(failure) or "experiment" in name)):
            raise failure
        return empty[0]

    def _write(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if not BOOKKEEPING.match(name):
            self._hold.report("MLflow", _describe(name))
        if not hasattr(self._local, name):
            return None
        call = CaughtCall(getattr(self._local, name), args, kwargs)
        if name in ("create_run", "create_logged_model") and call["experiment_id"]:
            with _locked(self._hold):
                self._copy_experiment(str(call["experiment_id"]))
        try:
            # A call about logging in the background may wait for the threads that do it.
            with contextlib.nullcontext() if "async" in name else _locked(self._hold):
                return call.proceed()
        except Exception as error:
            # What only the real store has, such as a resumed run, is left as it is. A wrong value still raises.
            if isinstance(error, NotImplementedError) or _is_missing(error):
                return None
            raise

    def _copy_experiment(self, identifier: str) -> None:
        if not self._local._has_experiment(identifier):
            name = identifier
            with contextlib.suppress(Exception):
                name = self._real.get_experiment(identifier).name
            self._local._create_experiment_with_id(name, identifier, None, None)


def _is_missing(error: Exception) -> bool:
    return getattr(error, "error_code", None) == "RESOURCE_DOES_NOT_EXIST"


def _describe(method: str) -> str:
    if re.search("registered_model|model_version", method):
        return "a change to the model registry"
    if method.startswith("delete"):
        return "a deletion"
    return "an experiment" if "experiment" in method else "a run"

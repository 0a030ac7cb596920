"""Hold back a rehearsal's uploads to the Hugging Face Hub, experiment trackers and cloud storage.

There are two defences. Each tracker is put in a mode that sends nothing, whatever the script asks for. Beneath that, an
HTTP request that writes to a known service is answered in this process. For the Hub, that is the main one.
Only the standard library is imported, until the script imports a client.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType

from torchsan.imports import AfterImport
from torchsan.uploads.hold import Hold, Report

__all__ = ["TRACKERS_OFF", "hold_uploads"]

# For processes that the patches do not reach, such as `python -I`.
TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
}

# For each library, the function of ours that patches it. Most processes import none, and then pay for none.
PATCHERS = {
    "httpx": "clients.patch_httpx",
    "httpx2": "clients.patch_httpx",
    "requests": "clients.patch_requests",
    "urllib.request": "clients.patch_urllib",
    "huggingface_hub._commit_api": "hub.patch_commits",
    "huggingface_hub.hf_api": "hub.patch_api",
    "huggingface_hub.repository": "hub.patch_git",
    "hf_xet": "hub.patch_xet",
    "wandb": "wandb.patch",
    "wandb.apis.public.service_api": "wandb.patch_api",
    "wandb.apis.public.runs": "wandb.patch_earlier_runs",
    "wandb.apis.public.summary": "wandb.patch_earlier_runs",
    "wandb.old.summary": "wandb.patch_earlier_runs",
    "wandb.cli.cli": "wandb.patch_sync_command",
    "wandb.cli.beta": "wandb.patch_sync_command",
    "mlflow": "mlflow.patch",
    "botocore.client": "storage.patch_botocore",
    "aiobotocore.client": "storage.patch_aiobotocore",
    "boto3.s3.transfer": "storage.patch_transfers",
    "fsspec": "storage.patch_fsspec",
    "clearml": "trackers.patch_clearml",
    "comet_ml": "trackers.patch_comet",
    "neptune": "trackers.patch_neptune",
    "neptune_scale": "trackers.patch_neptune_scale",
    "swanlab": "trackers.patch_swanlab",
    "trackio": "trackers.patch_trackio",
}

_hold = Hold()


def hold_uploads(report: Report, folder: str) -> Callable[[], None]:
    """Hold back this process's uploads, and return the function that ends that. Calls may be nested.

    `report(service, what)` hears of each different upload once, from whichever thread made it. What the script may read
    back is kept in `folder`.
    """
    release = _hold.add_listener(report)
    if len(_hold.listeners) == 1:
        _hold.folder = folder
        hook = AfterImport({name: functools.partial(_patch, patcher) for name, patcher in PATCHERS.items()})
        hook.install()
        _hold.on_undo(lambda: sys.meta_path.remove(hook) if hook in sys.meta_path else None)
    return release


def _patch(patcher: str, library: ModuleType) -> None:
    module, function = patcher.split(".")
    try:
        getattr(importlib.import_module(f"{__name__}.{module}"), function)(_hold, library)
    except Exception as error:  # The script's import must not fail.
        print(f"torchsan: uploads through {library.__name__} may not be held back ({error!r})", file=sys.stderr)

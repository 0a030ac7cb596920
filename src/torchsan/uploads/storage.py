"""Keep a rehearsal's checkpoints out of cloud storage, where they would replace the real ones."""

import contextlib
import functools
import inspect
import os
import re
import shutil
from typing import Any

from torchsan.uploads.hold import CaughtCall, Hold

STORAGE = "cloud storage"
S3_READS = ("Get", "Head", "List", "Select", "CreateSession")
REMOTE_PROTOCOLS = {"s3", "gs", "gcs", "abfs", "az", "adl", "oci", "oss", "hdfs", "webhdfs", "dbfs", "sftp", "ftp"}


def patch_botocore(hold: Hold, client: Any) -> None:
    hold.wrap(client, "BaseClient._make_api_call", lambda call: _answer_of_s3(hold, call) or call.proceed())


def patch_aiobotocore(hold: Hold, client: Any) -> None:
    async def call_api(call: CaughtCall) -> Any:
        return _answer_of_s3(hold, call) or await call.proceed()

    hold.wrap(client, "AioBaseClient._make_api_call", call_api)


def patch_transfers(hold: Hold, transfer: Any) -> None:
    """Keep boto3's uploads in botocore. On large machines it would hand them to native code."""
    hold.wrap(transfer, "_should_use_crt", lambda _: False)


def _answer_of_s3(hold: Hold, call: CaughtCall) -> dict[str, Any] | None:
    """Return a made-up answer to a write to S3, or None for a call that may go on."""
    if call.args[0].meta.service_model.service_name != "s3" or call["operation_name"].startswith(S3_READS):
        return None
    hold.report(STORAGE, "a write to S3")
    tag = {"ETag": '"held"'}
    return {
        **tag,
        "UploadId": "held",
        "CopyPartResult": tag,
        "Deleted": [],
        "ResponseMetadata": {"HTTPStatusCode": 200},
    }


def patch_fsspec(hold: Hold, fsspec: Any) -> None:
    def create(call: CaughtCall) -> Any:
        system = call.proceed()
        protocols = [system.protocol] if isinstance(system.protocol, str) else list(system.protocol)
        if REMOTE_PROTOCOLS.intersection(protocols) and "_is_held" not in vars(system):
            hold.set(system, "_is_held", True)
            _Layer(hold, fsspec, system, protocols[0]).install()
        return system

    hold.wrap(fsspec, "spec._Cached.__call__", create)


class _Layer:
    """A local folder over a remote file system. It takes the writes, so that the script can read them back."""

    def __init__(self, hold: Hold, fsspec: Any, system: Any, protocol: str) -> None:
        self._hold, self._fsspec, self._system, self._protocol = hold, fsspec, system, protocol
        self._local = fsspec.filesystem("file", auto_mkdir=True)

    def install(self) -> None:
        """Patch the file system's instance, which is where asynchronous ones keep their blocking methods."""
        for names, around in {
            "open": self._open,
            "pipe pipe_file touch": self._write,
            "mkdir makedirs": lambda _, call: os.makedirs(self._held(call[0]), exist_ok=True),
            "put put_file": self._put,
            "rm rm_file rmdir": self._remove,
            "mv copy cp_file": self._copy,
            "cat cat_file get get_file exists isfile isdir size modified": self._read,
            "info": self._info,
            "ls": self._list,
            "find glob": self._search,
        }.items():
            for name in names.split():
                self._hold.wrap(self._system, name, functools.partial(around, name))

    def _held(self, path: Any) -> str:
        inside = os.path.normpath(os.sep + self._system._strip_protocol(path).lstrip(os.sep))
        return f"{os.path.join(self._hold.folder, self._protocol)}{inside}"

    def _all_held(self, paths: Any) -> str | list[str]:
        if isinstance(paths, list):
            return [self._held(path) for path in paths]
        return self._held(paths) + os.sep * str(paths).endswith("/")

    def _report(self) -> None:
        self._hold.report(STORAGE, f"a write to {self._protocol}://")

    def _open(self, name: str, call: CaughtCall) -> Any:
        path, mode = call[0], call["mode"] or "rb"
        if not set(mode) & set("wax+"):
            return self._read(name, call)
        self._report()
        os.makedirs(os.path.dirname(self._held(path)), exist_ok=True)
        return self._locally(name, call)

    def _write(self, name: str, call: CaughtCall) -> None:
        self._report()
        contents = call[0] if isinstance(call[0], dict) else {call[0]: b"" if name == "touch" else call[1]}
        for path, content in contents.items():
            self._local.pipe_file(self._held(path), content)

    def _put(self, _: str, call: CaughtCall) -> None:
        self._report()
        self._local.copy(call[0], self._all_held(call[1]), recursive=True)

    def _remove(self, _: str, call: CaughtCall) -> None:
        self._report()
        with contextlib.suppress(FileNotFoundError):
            self._local.rm(self._all_held(call[0]), recursive=True)

    def _copy(self, name: str, call: CaughtCall) -> None:
        self._report()
        source, target = call[0], call[1]
        if not isinstance(source, list) and os.path.exists(self._held(source)):
            os.makedirs(os.path.dirname(self._held(target)), exist_ok=True)
            if name == "mv":
                shutil.move(self._held(source), self._held(target))
            else:
                self._local.copy(self._held(source), self._held(target), recursive=True)

    def _read(self, name: str, call: CaughtCall) -> Any:
        is_held = os.path.exists if name in ("exists", "isdir") else os.path.isfile
        path = call[0]
        return self._locally(name, call) if not isinstance(path, list) and is_held(self._held(path)) else call.proceed()

    def _info(self, _: str, call: CaughtCall) -> Any:
        held = self._held(path := call[0])
        if not os.path.exists(held):
            return call.proceed()
        return {**self._local.info(held), "name": self._system._strip_protocol(path)}

    def _list(self, _: str, call: CaughtCall) -> Any:
        held = self._held(path := call[0])
        if not os.path.isdir(held):
            return call.proceed()
        entries = {}
        with contextlib.suppress(FileNotFoundError):
            entries = {entry["name"]: entry for entry in call.function(path, detail=True)}
        for name in os.listdir(held):
            entry = self._system.info(f"{self._system._strip_protocol(path)}/{name}")
            entries[entry["name"]] = entry
        by_default = getattr(inspect.signature(call.function).parameters.get("detail"), "default", False)
        return list(entries.values() if (by_default if call["detail"] is None else call["detail"]) else entries)

    def _search(self, name: str, call: CaughtCall) -> Any:
        """The base class searches by `ls`. A file system's own search is quicker, and sees nothing that is held."""
        if not os.path.isdir(self._held(re.split(r"/[^/]*[*?[]", str(call[0]))[0])):
            return call.proceed()
        return getattr(self._fsspec.AbstractFileSystem, name)(self._system, *call.args, **call.kwargs)

    def _locally(self, name: str, call: CaughtCall) -> Any:
        named = {key: value for key, value in call.kwargs.items() if key != call.name_at(0)}
        return getattr(self._local, name)(self._held(call[0]), *call.args[1:], **named)

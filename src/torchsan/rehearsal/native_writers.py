"""Wrap the functions of common libraries that write files from native code, where Python raises no audit event."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from torchsan.imports import AfterImport
from torchsan.rehearsal.changes import OVERWRITING

UPDATING = os.O_RDWR | os.O_CREAT
NativeWriter = Callable[..., tuple[object, int]]
"""Takes a native function's arguments, and gives the path and the flags with which it will open that."""


def _first(filename: object = None, *_: object, **__: object) -> tuple[object, int]:
    return filename, OVERWRITING


def _second(_: object, filename: object = None, *__: object, **named: object) -> tuple[object, int]:
    return filename or named.get("path") or named.get("where"), OVERWRITING


NATIVE_WRITERS: dict[str, dict[str, NativeWriter]] = {
    "torch.jit": {
        "torch._C.PyTorchFileWriter.__init__": _second,
        "torch._C.ScriptModule.save": _second,
        "torch._C.ScriptModule._save_for_mobile": _second,
        "torch._C.ScriptFunction.save": _second,
        "torch._C._autograd._ProfilerResult.save": _second,
        "torch.from_file": lambda filename, shared=False, *_, **__: (filename, UPDATING if shared else 0),
    },
    "safetensors.torch": {"safetensors.torch.serialize_file": _second},
    "safetensors.numpy": {"safetensors.numpy.serialize_file": _second},
    "tokenizers": {"tokenizers.Tokenizer.save": _second},
    "pyarrow.parquet": {"pyarrow.parquet.ParquetWriter.__init__": _second},
    "h5py": {"h5py._hl.files.make_fid": lambda name, mode, *_, **__: (name, 0 if mode == "r" else UPDATING)},
    "cv2": {"cv2.imwrite": _first},
}
"""By the module after whose import they exist."""


def wrap_native_writers(around: Callable[..., Any]) -> Callable[[], None]:
    """Send each writer's calls to `around(writer, original, *arguments)`. Return the function that undoes it."""
    undo = contextlib.ExitStack()

    def wrap(owner: object, name: str, writer: NativeWriter) -> None:
        original = getattr(owner, name)
        undo.callback(setattr, owner, name, vars(owner)[name])
        setattr(
            owner, name, functools.wraps(original)(lambda *args, **kwargs: around(writer, original, *args, **kwargs))
        )

    def wrap_all(writers: dict[str, NativeWriter], _: object) -> None:
        for dotted, writer in writers.items():
            package, *owners, name = dotted.split(".")
            if owners and f"{package}.{owners[0]}" in sys.modules:  # Its package does not know of it yet.
                package += f".{owners.pop(0)}"
            with contextlib.suppress(AttributeError, KeyError, TypeError):  # Another version of the library.
                wrap(functools.reduce(getattr, owners, sys.modules[package]), name, writer)

    finder = AfterImport({name: functools.partial(wrap_all, writers) for name, writers in NATIVE_WRITERS.items()})
    finder.install()
    undo.callback(sys.meta_path.remove, finder)
    return undo.close

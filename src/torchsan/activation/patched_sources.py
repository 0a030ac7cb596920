"""Run patched copies of source files in the place of the originals, which stay as they are. For `torchsan fix`."""

import _io  # noqa: PLC2701 (The import system reads through it.)
import io
import os
import sys
import tokenize
from collections.abc import Callable, Mapping
from importlib.machinery import SourceFileLoader
from typing import Any


def install(copies: Mapping[str, str]) -> None:
    """Take the path of each copy by the real path of its original. The code keeps the original's name."""

    def copy_of(path: Any) -> str | None:
        return copies.get(os.path.realpath(path)) if isinstance(path, str | os.PathLike) else None

    def redirected(opener: Callable[..., Any]) -> Callable[..., Any]:
        return lambda path, *args: opener(copy_of(path) or path, *args)

    def path_stats(loader: SourceFileLoader, path: str) -> Mapping[str, Any]:
        if copy_of(path):
            raise OSError  # Python then neither reads nor writes a cache of the bytecode.
        return true_stats(loader, path)

    def run_script(event: str, arguments: tuple[Any, ...]) -> None:
        """Python reads the main script in C, so run the copy just before it would."""
        if event == "cpython.run_file" and copy_of(script := arguments[0]):
            namespace = vars(sys.modules["__main__"])
            namespace.update(__file__=script, __cached__=None, __loader__=SourceFileLoader("__main__", script))
            with io.open_code(script) as file:
                code = compile(file.read(), script, "exec", dont_inherit=True)
            exec(code, namespace)
            sys.exit()

    true_stats = SourceFileLoader.path_stats
    SourceFileLoader.path_stats = path_stats  # type: ignore[method-assign,assignment]
    io.open_code = _io.open_code = redirected(io.open_code)  # Imports and `runpy`.
    tokenize.open = redirected(tokenize.open)  # Tracebacks, `inspect` and findings.
    if any(map(copy_of, sys.argv[:1])):
        vars(run_script)["__cantrace__"] = True
        sys.addaudithook(run_script)

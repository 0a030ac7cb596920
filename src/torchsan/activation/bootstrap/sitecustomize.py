"""Python imports this at start-up, because `torchsan run` has put its folder on PYTHONPATH.

It runs in every Python of the command, so it must parse on old ones, and may be in an environment without torchsan.
"""

import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))


def start_probe():  # type: () -> None
    import importlib.machinery
    import importlib.util

    # The package alone. Putting its parent on the path would lend the command another environment's libraries.
    parent = os.path.dirname(os.path.dirname(os.path.dirname(HERE)))
    spec = importlib.machinery.PathFinder.find_spec("torchsan", [parent])
    if spec is not None and spec.loader is not None:
        sys.modules["torchsan"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["torchsan"])
        importlib.import_module("torchsan.activation.startup").start()


def run_shadowed_sitecustomize():  # type: () -> None
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HERE]
if "TORCHSAN_OPTIONS" in os.environ and sys.version_info >= (3, 11):
    start_probe()
run_shadowed_sitecustomize()

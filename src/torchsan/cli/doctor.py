"""Test torchsan against the installed torch, and print what a bug report needs."""

import argparse
import os
import platform
import subprocess
import sys

LIBRARIES = ("numpy", "torchvision", "lightning", "transformers", "accelerate", "deepspeed", "triton", "flash_attn")
VARIABLES = ("CUDA_VISIBLE_DEVICES", "PYTHONPATH", "PYTORCH_JIT", "TRITON_INTERPRET", "TORCH_DISTRIBUTED_DEBUG")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--patches", action="store_true", help="also list the attributes that torchsan replaces")


def execute(arguments: argparse.Namespace) -> int:
    for name, fact in _facts().items():
        print(f"{name:14}{fact}", flush=True)
    # The self-tests bring their own GPUs.
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-P", "-m", "torchsan.activation.checkup", *["--patches"] * arguments.patches]
    status = subprocess.run(command, env=environment).returncode
    if status == 0:
        print("\ntorchsan works with this torch")
        return 0
    trouble = "a self-test failed" if status == 4 else f"the self-tests broke off with status {status}"
    print(f"\n{trouble}: use torch 2.11 to 2.14, and if this is one, please report it with the text above")
    return 4


def _facts() -> dict[str, str]:
    import psutil

    from torchsan.report.printable import printable
    from torchsan.report.text import version

    memory = psutil.virtual_memory()
    versions = {name: _version(name) for name in LIBRARIES}
    variables = [f"{name}={os.environ[name]}" for name in VARIABLES if name in os.environ]
    return {
        "torchsan": version(),
        "python": f"{platform.python_version()}, at {sys.executable}",
        "system": platform.platform(),
        "machine": f"{os.cpu_count()} cores, {memory.available >> 30} of {memory.total >> 30} GiB free",
        "real GPUs": _real_gpus(),
        "libraries": ", ".join(f"{name} {found}" for name, found in versions.items() if found) or "none",
        "environment": printable(" ".join(variables)) or "nothing that matters",
    }


def _version(package: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _real_gpus() -> str:
    from torchsan.supervisor.gpus import BrokenDriver, count_real_gpus

    try:
        return str(count_real_gpus(os.environ) or "none")
    except BrokenDriver as error:
        return f"unusable: {error}"

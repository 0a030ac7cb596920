"""Decide between real GPUs, virtual ones and none."""

import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torchsan.findings import Outcome, Problem, Verdict

DEFAULT_VIRTUAL_GPUS = 2
VISIBLE = "CUDA_VISIBLE_DEVICES"
CUDA_ERROR_NO_DEVICE = 100
NVIDIA, DISPLAY_CONTROLLER = "0x10de", "0x03"


class BrokenDriver(Exception):
    """The machine has a GPU that CUDA cannot use. Falling back to virtual ones would hide that."""

    def verdict(self) -> Verdict:
        fix = "repair the driver, or choose virtual GPUs with --gpus N"
        return Verdict(problems=[Problem(Outcome.UNSUPPORTED, str(self), fix)])


@dataclass(frozen=True)
class Gpus:
    virtual: int = 0
    real: int = 0
    remark: str = ""
    visible: str | None = None
    """CUDA_VISIBLE_DEVICES for the command."""

    def __str__(self) -> str:
        count = self.virtual or self.real
        name = f"{count} {'virtual' if self.virtual else 'real'} GPU{'s' if count > 1 else ''}"
        if count == 0:
            name = "the CPU, with no GPU" if self.visible == "" else "this machine as it is, with no NVIDIA GPU"
        return f"{name} ({self.remark})" if self.remark else name


def choose_gpus(requested: int | None, environment: Mapping[str, str]) -> Gpus:
    inherited = environment.get(VISIBLE)
    if requested == 0:
        return Gpus(visible="")
    if requested is None and (real := count_real_gpus(environment)):
        return Gpus(real=real, visible=inherited)
    count = requested or DEFAULT_VIRTUAL_GPUS
    if inherited is None:
        return Gpus(virtual=count, remark="" if requested else "no real one was found")
    if set(inherited.replace(" ", "").split(",")) <= set(map(str, range(count))):
        return Gpus(virtual=count, remark=f"with {VISIBLE}={inherited}", visible=inherited)
    return Gpus(virtual=count, remark=f"ignoring {VISIBLE}={inherited}")


def gpus_as_they_are(environment: Mapping[str, str]) -> Gpus:
    """Give a production job what the machine has, be that another maker's GPU or a broken driver."""
    try:
        return Gpus(real=count_real_gpus(environment), visible=environment.get(VISIBLE))
    except BrokenDriver as error:
        return Gpus(remark=str(error), visible=environment.get(VISIBLE))


def count_real_gpus(environment: Mapping[str, str]) -> int:
    match _ask_driver(environment):
        case 0, count:
            return count
        case status, _:
            if status == CUDA_ERROR_NO_DEVICE and VISIBLE in environment:
                return 0
            trouble = f"its driver fails with CUDA error {status}"
        case _:
            trouble = "its driver library, libcuda.so.1, cannot be loaded"
    if has_nvidia_hardware():
        raise BrokenDriver(f"this machine has an NVIDIA GPU, but {trouble}")
    return 0


def _ask_driver(environment: Mapping[str, str]) -> list[int]:
    program = [sys.executable, "-S", "-P", str(Path(__file__).with_name("ask_driver.py"))]
    answer = subprocess.run(program, env=environment, stdin=subprocess.DEVNULL, capture_output=True).stdout
    return [int(word) for word in answer.split()[-2:] if word.isdigit()]


def has_nvidia_hardware(pci: Path = Path("/sys/bus/pci/devices")) -> bool:
    for device in pci.glob("*"):
        try:
            vendor, kind = (device / "vendor").read_text(), (device / "class").read_text()
        except OSError:
            continue
        if vendor.startswith(NVIDIA) and kind.startswith(DISPLAY_CONTROLLER):
            return True
    return False

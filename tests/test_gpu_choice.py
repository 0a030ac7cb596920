"""Real GPUs, virtual ones or none."""

import os

import pytest

from torchsan.supervisor import BrokenDriver, choose_gpus, gpus

FAKE_CTYPES = """
import os
seen = len(list(filter(None, os.environ["CUDA_VISIBLE_DEVICES"].split(","))))
class c_int: value = 0
def byref(number): return number
class CDLL:
    def __init__(self, name): assert name == "libcuda.so.1"
    def cuInit(self, flags): return 0 if seen else 100
    def cuDeviceGetCount(self, count): count.value = seen; return 0
"""


def machine(monkeypatch, *, has_hardware, status=None, count=0):
    monkeypatch.setattr(gpus, "_ask_driver", lambda environment: [] if status is None else [status, count])
    monkeypatch.setattr(gpus, "has_nvidia_hardware", lambda: has_hardware)


def test_real_gpus_are_the_default(monkeypatch):
    machine(monkeypatch, has_hardware=True, status=0, count=4)
    assert (str(choose_gpus(None, {})), str(choose_gpus(1, {}))) == ("4 real GPUs", "1 virtual GPU")


@pytest.mark.parametrize(("visible", "count"), [("0,1,2", 3), ("1", 1), ("", 0)])
def test_driver_is_asked_in_the_commands_environment(tmp_path, visible, count):
    (tmp_path / "ctypes.py").write_text(FAKE_CTYPES)
    assert gpus.count_real_gpus({**os.environ, "PYTHONPATH": str(tmp_path), gpus.VISIBLE: visible}) == count


def test_two_virtual_gpus_without_hardware(monkeypatch):
    machine(monkeypatch, has_hardware=False)
    assert choose_gpus(None, {}).virtual == 2


@pytest.mark.parametrize("status", [None, 803])
def test_broken_driver_is_an_error(monkeypatch, status):
    machine(monkeypatch, has_hardware=True, status=status)
    with pytest.raises(BrokenDriver):
        choose_gpus(None, {})


@pytest.mark.parametrize(("inherited", "passed_on"), [("1", "1"), ("", None), ("5", None), ("GPU-8f", None)])
def test_inherited_visibility_counts_only_if_it_names_virtual_gpus(inherited, passed_on):
    assert choose_gpus(2, {gpus.VISIBLE: inherited}).visible == passed_on
    assert gpus.VISIBLE in str(choose_gpus(2, {gpus.VISIBLE: inherited}))


@pytest.mark.parametrize(("kind", "expected"), [("0x030200", True), ("0x020700", False)])
def test_hardware_is_a_display_controller_from_nvidia(tmp_path, kind, expected):
    (tmp_path / "slot").mkdir()
    (tmp_path / "slot" / "vendor").write_text("0x10de\n")
    (tmp_path / "slot" / "class").write_text(kind)
    assert gpus.has_nvidia_hardware(tmp_path) == expected

"""Real GPUs, virtual ones or none."""

from types import SimpleNamespace

import pytest

from torchsan.supervisor import BrokenDriver, choose_gpus, gpus


def machine(monkeypatch, *, has_hardware, status=None, count=0, visible=None):
    def report_count(pointer):
        pointer._obj.value = count
        return 0

    def load(name):
        if status is None:
            raise OSError(name)
        return SimpleNamespace(cuInit=lambda flags: status, cuDeviceGetCount=report_count)

    monkeypatch.setattr(gpus.ctypes, "CDLL", load)
    monkeypatch.setattr(gpus, "has_nvidia_hardware", lambda: has_hardware)
    monkeypatch.delenv(gpus.VISIBLE, raising=False)
    if visible is not None:
        monkeypatch.setenv(gpus.VISIBLE, visible)


def test_real_gpus_are_the_default(monkeypatch):
    machine(monkeypatch, has_hardware=True, status=0, count=4)
    assert (str(choose_gpus(None)), str(choose_gpus(1))) == ("4 real GPUs", "1 virtual GPU")


def test_two_virtual_gpus_without_hardware(monkeypatch):
    machine(monkeypatch, has_hardware=False)
    assert choose_gpus(None).virtual == 2


@pytest.mark.parametrize("status", [None, 803])
def test_broken_driver_is_an_error(monkeypatch, status):
    machine(monkeypatch, has_hardware=True, status=status)
    with pytest.raises(BrokenDriver):
        choose_gpus(None)


@pytest.mark.parametrize(("inherited", "passed_on"), [("1", "1"), ("", None), ("5", None), ("GPU-8f", None)])
def test_inherited_visibility_counts_only_if_it_names_virtual_gpus(monkeypatch, inherited, passed_on):
    machine(monkeypatch, has_hardware=False, visible=inherited)
    assert choose_gpus(2).visible == passed_on
    assert gpus.VISIBLE in str(choose_gpus(2))


@pytest.mark.parametrize(("kind", "expected"), [("0x030200", True), ("0x020700", False)])
def test_hardware_is_a_display_controller_from_nvidia(tmp_path, kind, expected):
    (tmp_path / "slot").mkdir()
    (tmp_path / "slot" / "vendor").write_text("0x10de\n")
    (tmp_path / "slot" / "class").write_text(kind)
    assert gpus.has_nvidia_hardware(tmp_path) == expected

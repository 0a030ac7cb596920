"""Checks declare themselves, and can be given made-up events with no probe."""

import pytest
import torch

from torchsan import checks
from torchsan.checks.check import on
from torchsan.checks.device import invalid_ordinal, mixed_operands
from torchsan.checks.portability import refused
from torchsan.findings.rules import FAMILIES
from torchsan.probe.events import faults, program

ERROR = RuntimeError("made up")


@pytest.mark.parametrize(
    ("check", "event", "rule"),
    [
        (invalid_ordinal.used, faults.InvalidOrdinal(ERROR, 7), "device/invalid-ordinal"),
        (refused.missing_kernel, faults.MissingKernel(ERROR, "mm", torch.int64), "portability/unsupported-dtype"),
        (refused.compile_skipped, program.CompileSkipped(), "portability/compile-skipped"),
    ],
)
def test_a_made_up_event_gives_its_finding(check, event, rule):
    assert check(event).rule.id == rule


def test_the_general_check_of_an_error_comes_after_the_specific_ones():
    order = [check.function for check in checks.all_checks() if faults.MixedDevices in check.kinds]
    assert len(order) > 5
    assert order[-1] is mixed_operands.mixed_operands


def test_going_before_a_module_that_is_no_rival_is_refused(monkeypatch):
    stray = on(faults.InvalidOrdinal, before="device.mixed_operands")(lambda _: None)
    stray.__module__ = invalid_ordinal.__name__
    monkeypatch.setattr(invalid_ordinal, "stray", stray, raising=False)
    with pytest.raises(LookupError, match="checks none of its events"):
        checks.all_checks.__wrapped__()


def test_each_family_of_a_run_says_when_it_is_covered():
    in_process = {family.name for family in FAMILIES if family.command == "run" and not family.compares_ranks}
    assert set(checks.coverage_by_family()) == in_process

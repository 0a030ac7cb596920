"""Errors that the script catches, and `--keep-going`."""

import pytest

from torchsan.findings import Outcome
from torchsan.runlog import EventReader, RunDirectory

TRAINER = """
    model = nn.Linear(3, 1).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    def step(x):
        model(x).sum().backward()
        optimizer.step(), optimizer.zero_grad()
"""
PROBE = """
    try:
        torch.ones(1, device="cuda:7")
    except RuntimeError:
        pass
"""


def rules_of(verdict):
    return [finding.rule.id for finding in verdict.findings]


def test_survived_error_is_no_finding(check):
    assert check(TRAINER + PROBE + "    step(torch.ones(3).cuda())").outcome == Outcome.CLEAN


def test_probing_is_no_finding_in_a_run_that_does_not_train(check):
    assert check(TRAINER + PROBE).outcome == Outcome.CLEAN


def test_caught_error_counts_if_the_command_then_fails(check):
    assert rules_of(check(PROBE + "    raise SystemExit(1)")) == ["device/invalid-ordinal"]


def test_error_that_training_outlived_is_not_blamed_for_a_later_failure(check):
    verdict = check(TRAINER + PROBE + "    step(torch.ones(3).cuda())\n    {}['missing']")
    assert verdict.outcome == Outcome.SCRIPT_FAILED


def test_fatal_error_hides_those_that_were_survived(check):
    assert rules_of(check(PROBE + "    torch.ones(2).cuda() + torch.ones(2)")) == ["device/mixed-operands"]


def test_error_that_is_raised_anew_still_counts(check):
    verdict = check("""
        try:
            torch.ones(2).cuda().numpy()
        except TypeError as error:
            raise ValueError("evaluation failed") from error
    """)
    assert rules_of(verdict) == ["device/numpy-of-gpu-tensor"]


@pytest.mark.parametrize(("bad_steps", "expected"), [(4, ["device/mixed-operands"]), (3, [])])
def test_swallowing_counts_only_in_every_step(check, bad_steps, expected):
    loop = f"""
    for index in range(4):
        try:
            step(torch.ones(3) if index < {bad_steps} else torch.ones(3).cuda())
        except RuntimeError:
            continue
    """
    assert rules_of(check(TRAINER + loop)) == expected


def test_fallback_in_every_step_does_not_grow_the_log(check):
    loop = """
    for _ in range(300):
        try:
            step(torch.ones(3))
        except RuntimeError:
            step(torch.ones(3).cuda())
    """
    verdict = check(TRAINER + loop)
    assert verdict.outcome == Outcome.CLEAN
    assert len(EventReader(RunDirectory(verdict.run_dir)).read_new()) < 60


MANY_FAULTS = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = [nn.Linear(3, 3),
                           nn.Linear(3, 3)]
            self.offset = torch.ones(3)
            self.head = nn.Linear(3, 2)
        def forward(self, x):
            for layer in self.layers:
                x = layer(x) + self.offset
            return self.head(x * self.offset + torch.randn(3))
    def main():
        model = Net().cuda()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            labels = torch.tensor([0, 1])
            labels.cuda()
            out = model(torch.ones(2, 3, device="cuda:4"))
            F.cross_entropy(out, labels).backward()
            optimizer.step(), optimizer.zero_grad()
            out.detach().numpy(), labels.numpy(), (out.argmax(1) == labels).sum()
"""
ALL_OF_THEM = [
    "device/invalid-ordinal",
    "device/unregistered-module",
    "device/unmoved-attribute",
    "device/mixed-operands",
    "device/dropped-move",
    "device/numpy-of-gpu-tensor",
]


def test_keep_going_lists_each_independent_fault_once(check):
    verdict = check(MANY_FAULTS + "    main()", keep_going=True)
    assert (rules_of(verdict), verdict.steps, verdict.command_status) == (ALL_OF_THEM, 3, 0)


def test_keep_going_sees_through_a_handler_that_only_gives_up(check):
    ending = """
    try:
        main()
    except Exception:
        print("failed")
        raise
    """
    assert rules_of(check(MANY_FAULTS + ending, keep_going=True)) == ALL_OF_THEM


def test_without_keep_going_the_first_fault_ends_the_run(check):
    assert rules_of(check(MANY_FAULTS + "    main()")) == ALL_OF_THEM[:1]


def test_keep_going_sees_through_an_out_of_memory_guard(check):
    ending = """
    try:
        main()
    except RuntimeError as error:
        if "out of memory" in str(error):
            print("skipped")
        else:
            raise
    """
    assert rules_of(check(MANY_FAULTS + ending, keep_going=True)) == ALL_OF_THEM


def test_fault_while_stopping_at_the_step_limit_counts(check):
    ending = """
    try:
        while True:
            step(torch.ones(3).cuda())
    finally:
        model.weight.detach().numpy()
    """
    assert rules_of(check(TRAINER + ending, steps=2)) == ["device/numpy-of-gpu-tensor"]

"""A clean run says what it covered."""

from rank_logs import new_run, rank_log

from torchsan.report.terminal import verdict_lines
from torchsan.runlog import EventWriter, Kind
from torchsan.runlog.ranks import Issued, Left, ModelDefined, Stepped
from torchsan.supervisor import judge

TRAIN = """
    model = {}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model(torch.ones(4, 2, device=next(model.parameters()).device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def lines_of(verdict):
    return [line.plain for line in verdict_lines(verdict)]


def test_dataparallel_training(check):
    assert lines_of(check(TRAIN.format("nn.DataParallel(nn.Linear(2, 1).cuda())"))) == [
        "covered: 2 virtual GPUs, no ranks, 3 optimizer steps, 0 collectives",
        "checked: device, dataparallel, numeric, portability, memory, autograd, training "
        "(nothing to check for collective, replica, race)",
        "learned: 2 parameter tensors",
        "torchsan: clean after 3 optimizer steps",
    ]


def test_gpus_that_the_script_never_uses_are_not_covered(check):
    covered, checked, *_ = lines_of(check(TRAIN.format("nn.Linear(2, 1); torch.cuda.is_available()")))
    assert covered.startswith("covered: 2 virtual GPUs (unused),")
    assert checked.startswith("checked: numeric, memory, autograd, training (nothing to check for device,")


def test_no_step_does_not_read_like_a_pass(check):
    verdict = check("torch.ones(2).cuda() + 1")
    assert (verdict.outcome, verdict.coverage.families) == ("clean", ["device", "portability"])
    assert "training was not checked, because no optimizer step ran" in lines_of(verdict)[-1]
    assert "clean" not in " ".join(lines_of(verdict))


def test_ranks_and_collectives(tmp_path):
    run = new_run(tmp_path)
    for rank in range(3):
        log = rank_log(run, rank, 3)
        log.write(ModelDefined("net", ["weight"], {}, 0, is_ddp=True))
        for step in range(1, 6):
            log.write(Issued(0, "all_reduce", "float32[4]", 0))
            log.write(Stepped(0, "net", step, step, [0.1], ["w"], ["g"], {}))
        log.write(Left(has_failed=False, stack=0))
    events = EventWriter(run)
    events.write(Kind.TORCH_IMPORTED)
    events.write(Kind.STEP, count=5, at_exit=True)
    events.write(Kind.COMMAND_ENDED, status=0, interrupted_by=None)
    covered, checked, _ = lines_of(judge([run]))
    assert covered == "covered: no GPU, 3 ranks, 5 optimizer steps, 5 collectives"
    assert checked.startswith("checked: collective, replica")

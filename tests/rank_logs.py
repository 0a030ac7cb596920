"""Write ranks' logs by hand, for tests and benchmarks of the analysis."""

from torchsan.events import RunDirectory
from torchsan.events.ranks import GroupDefined, Joined, RankWriter, StackDefined


def new_run(folder):
    run = RunDirectory(str(folder))
    run.create()
    return run


def rank_log(run, rank, world, groups=(), job="job"):
    """Group 0 is the world, and stack 0 is one line."""
    log = RankWriter(run)
    log.write(Joined(job, rank, world, may_restart=False))
    log.write(StackDefined(0, [["/project/train.py", 7, "communicate()", 0, 13]]))
    for number, members in enumerate([None, *groups]):
        log.write(GroupDefined(number, str(number), members))
    return log

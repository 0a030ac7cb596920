"""Write ranks' logs by hand, for tests and benchmarks of the analysis."""

from torchsan.runlog import RunDirectory
from torchsan.runlog.ranks import GroupDefined, Issued, Joined, ModelDefined, RankWriter, StackDefined, Stepped


def new_run(folder):
    run = RunDirectory(str(folder))
    run.create()
    return run


def rank_log(run, rank, world, groups=(), job="job", backends=None, **joined):
    """Group 0 is the world, and stack 0 is one line."""
    log = RankWriter(run)
    log.write(Joined(job, rank, world, may_restart=False, **joined))
    log.write(StackDefined(0, [["/project/train.py", 7, "communicate()", 0, 13]]))
    for number, members in enumerate([None, *groups]):
        log.write(GroupDefined(number, str(number), members, backends[number] if backends else ""))
    return log


SKIPPING = """\
for x, keep in loader:
    if not keep:
        continue
    model(x).sum().backward()
dist.barrier()
"""


def skipping_job(run, script, world, skipping):
    """After one step together, some ranks skip the last batch and go on to the barrier."""
    script.write_text(SKIPPING)
    loop, step, barrier = 1, 4, 5
    for rank in range(world):
        log = rank_log(run, rank, world)
        for line in loop, step, barrier:
            text = SKIPPING.splitlines()[line - 1]
            log.write(StackDefined(line, [[str(script), line, text, len(text) - len(text.lstrip()), len(text)]]))
        path = [["batch", loop], ["forward", step], ["backward", step]]
        training = Issued(0, "all_reduce", "float32[4]", step, role="gradients", path=path)
        log.write(ModelDefined("net", ["weight"], {}, 0, is_ddp=True))
        log.write(training)
        log.write(Stepped(0, "net", 1, 1, [0.1], ["w"], ["g"], {"step": step}))
        skipped = Issued(0, "barrier", "", barrier, step=1, path=[["batch", loop], ["end of data", loop]])
        log.write(skipped if rank in skipping else training._replace(step=1))

"""Ranks that hang, or disagree on a collective."""

from torchsan.findings.rule import Rule, Severity

AGREE = "skip = torch.tensor(float(loss > limit), device=device)\ndist.all_reduce(skip)\nif skip:\n    continue"

MISMATCH = Rule(
    "collective/mismatch",
    Severity.ERROR,
    "Ranks are in different collectives",
    "A group's collectives pair up by their order alone. Once one rank makes a call more or fewer, every later "
    "pair is wrong: the job hangs, or goes on with values from unrelated tensors. DDP makes collectives of its "
    "own in `forward` and `backward`, so those too must run equally often on every rank.",
    wrong="if loss > limit:\n    continue",
    right=AGREE,
)
UNEQUAL_ARGUMENTS = Rule(
    "collective/unequal-arguments",
    Severity.ERROR,
    "Ranks give one collective different sizes, dtypes, roots or reductions",
    "NCCL does not check that the ranks agree. The job hangs, or goes on with wrong values.",
    wrong="dist.all_gather([torch.empty_like(kept) for _ in range(world)], kept)",
    right="dist.all_gather_object([None] * world, kept.cpu())",
)
CROSSED_CALLS = Rule(
    "collective/crossed-calls",
    Severity.ERROR,
    "Ranks make the same calls in different orders",
    "Where the tensors happen to match in size, nothing hangs, and each result mixes two different quantities. "
    "The order of a set, or of a dict that each rank fills from its own samples, differs between ranks.",
    wrong="for name in metrics:\n    dist.all_reduce(metrics[name])",
    right="for name in sorted(metrics):\n    dist.all_reduce(metrics[name])",
)
DEADLOCK = Rule(
    "collective/deadlock",
    Severity.ERROR,
    "Ranks wait for each other in a cycle",
    "Each rank waits for a call that another will make only after its own wait. NCCL runs two ranks' sends and "
    "receives in order, even `isend` and `irecv`, and the first of them waits for the peer. Ranks that both send "
    "first can get away with small tensors, and hang with large ones.",
    wrong="dist.send(out, peer)\ndist.recv(into, peer)",
    right="both = [dist.P2POp(dist.isend, out, peer), dist.P2POp(dist.irecv, into, peer)]\n"
    "for work in dist.batch_isend_irecv(both):\n    work.wait()",
)
RANK_LEFT = Rule(
    "collective/rank-left",
    Severity.ERROR,
    "A rank waits for one that has finished",
    "The other rank ended, or destroyed its process group, without making the matching call. Uneven data and "
    "an early stop that each rank decides alone are the usual reasons.",
    wrong="for batch in uneven_loader:\n    train(batch)",
    right="with model.join():\n    for batch in uneven_loader:\n        train(batch)",
)
GROUP_CREATION = Rule(
    "collective/group-creation",
    Severity.ERROR,
    "Not all ranks create the same groups in the same order",
    "Groups are named by counting calls of `new_group`. Every rank must make every call, also for groups that "
    "it is no member of.",
    wrong="if rank in members:\n    group = dist.new_group(members)",
    right="group = dist.new_group(members)",
)
UNUSED_PARAMETERS = Rule(
    "collective/unused-parameters",
    Severity.ERROR,
    "DDP waits for gradients that never come",
    "DDP averages gradients once every parameter that requires one has it. A parameter that does not reach the "
    "loss leaves the step unfinished, and the next forward pass fails.",
    wrong="DistributedDataParallel(model)",
    right="DistributedDataParallel(model, find_unused_parameters=True)",
)
RESTARTED = Rule(
    "collective/restarted",
    Severity.NOTE,
    "A process died, and the job was started again",
    "The command ended well, but not at its first attempt. What ended the earlier one may well happen again, and "
    "the count of steps is that of one attempt.",
    wrong="# torchrun --max-restarts 3 train.py",
    right="# torchrun --max-restarts 0 train.py, to see the failure",
)
RANK_STATUS = Rule(
    "collective/rank-status",
    Severity.NOTE,
    "What each rank is doing",
    "Shown when ranks have waited a minute for another, and when a job ends with a rank that never finished. A "
    "slow rank is no fault, and neither is a log that is missing or behind.",
    wrong="dist.barrier()  # Waits while rank 0 prepares the data, and may time out.",
    right='dist.init_process_group("nccl", timeout=timedelta(hours=2))',
)

"""Ranks agree on all that they should share. Each fault has a twin that is correct, and so are the look-alikes."""

import textwrap

import pytest
from harness import marked_lines, torchsan, write_script
from test_ranks import assert_named, write_job

FRAMEWORK = """
    import torch.distributed as dist
    class Metric(nn.Module):
        def __init__(self, value):
            super().__init__()
            self.value = value
        def compute(self):
            dist.barrier()
            dist.all_reduce(self.value)
    def fit(hook):
        metrics = {}
        hook(lambda name, value: metrics.update({name: Metric(value)}))
        for name, metric in metrics.items():
            metric.compute()
        dist.barrier()
"""
FAULTS = {
    "frozen teacher": (
        "replica/frozen-weights-differ",
        """
        torch.manual_seed(0 if FIXED else rank)
        teacher = nn.Linear(4, 1)  # cause
        teacher.to(device)
        model, optimizer = wrap()
        torch.manual_seed(rank)
        for _ in range(2):
            F.mse_loss(model(x := batch()), teacher(x).detach()).backward()
            optimizer.step(), optimizer.zero_grad()
        """,
    ),
    "moving average copied before the wrapping": (
        "replica/frozen-weights-differ",
        """
        import copy
        early = copy.deepcopy(net).requires_grad_(False)  # cause
        model, optimizer = wrap()
        teacher = copy.deepcopy(net).requires_grad_(False) if FIXED else early
        for _ in range(2):
            F.mse_loss(model(x := batch()), teacher(x + 1)).backward()
            optimizer.step(), optimizer.zero_grad()
            for average, weight in zip(teacher.parameters(), net.parameters()):
                average.lerp_(weight.detach(), 0.1)
        """,
    ),
    "trip to the cpu": (
        "replica/parameter-unknown-to-ddp",
        """
        model, optimizer = wrap()
        train(model, optimizer)
        model.cpu()  # cause
        model.to(device)
        train(DDP(net) if FIXED else model, optimizer)
        """,
    ),
    "one layer offloaded by hand": (
        "collective/unused-parameters",
        """
        model, optimizer = wrap()
        weight = net[0].weight
        weight.data = weight.data.clone() if FIXED else weight.data.cpu()  # cause
        weight.data = weight.data.to(device)
        for _ in range(2):
            train(model, optimizer)
        """,
    ),
    "shards clipped alone": (
        "replica/shards-scaled-differently",
        """
        from torch.distributed.fsdp import FullyShardedDataParallel
        model = FullyShardedDataParallel(net)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        model(batch()).sum().backward()
        model.clip_grad_norm_(0.5) if FIXED else nn.utils.clip_grad_norm_(model.parameters(), 0.5)  # cause
        optimizer.step(), optimizer.zero_grad()
        """,
    ),
    "shards divided by the rank's own count": (
        "replica/shards-scaled-differently",
        """
        from torch.distributed.fsdp import fully_shard
        optimizer = torch.optim.SGD(fully_shard(net).parameters(), lr=0.01)
        net(batch()).sum().backward()
        for weight in net.parameters():
            weight.grad.div_(7 if FIXED else 3 + rank)  # cause
        optimizer.step(), optimizer.zero_grad()
        """,
    ),
    "split drawn by each rank": (
        "replica/split-differs",
        """
        generator = torch.Generator().manual_seed(0 if FIXED else rank)
        data, held_out = torch.utils.data.random_split(torch.arange(64.0).view(16, 4), [12, 4], generator)  # cause
        model, optimizer = wrap()
        for x in DataLoader(data, batch_size=2, sampler=DistributedSampler(data)):
            model(x.to(device)).mean().backward()
            optimizer.step(), optimizer.zero_grad()
        """,
    ),
    "wrapped twice": (
        "replica/wrapped-twice",
        """
        model, optimizer = wrap()
        model = DDP(model.module if FIXED else model)  # cause
        train(model, optimizer)
        """,
    ),
    "every pass under no_sync": (
        "replica/gradients-not-synchronised",
        """
        model, optimizer = wrap()
        with model.no_sync():  # cause
            for _ in range(2 - FIXED):
                model(batch()).sum().backward()
        if FIXED:
            model(batch()).sum().backward()
        optimizer.step(), optimizer.zero_grad()
        """,
    ),
    "one seed draws every rank's samples": (
        "replica/same-samples",
        """
        model, optimizer = wrap()
        torch.manual_seed(rank if FIXED else 0)
        corpus = torch.arange(400.0).view(100, 4) / 400
        for _ in range(4):
            chosen = torch.randint(100, (3,))  # cause
            model(corpus[chosen].to(device)).sum().backward()
            optimizer.step(), optimizer.zero_grad()
        """,
    ),
    "a framework reduces metrics in each rank's order": (
        "collective/crossed-calls",
        """
        def validate(log):
            for name in ["loss", "accuracy"][:: 1 if FIXED else 1 - 2 * rank]:
                log(name, batch())  # cause
        framework.fit(validate)
        """,
    ),
    "a framework reduces a metric of one rank": (
        "collective/rank-left",
        """
        def validate(log):
            if rank == 0 or FIXED:  # cause
                log("score", batch())
        framework.fit(validate)
        """,
    ),
}
LOOK_ALIKES = """
    from torch.distributed.fsdp import fully_shard
    class Queue(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.randn(3, 4, device=device))
        def forward(self, x):
            self.rows.copy_(x)
    head = nn.Linear(4, 1)
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 4), head).to(device).requires_grad_(False)
    torch.manual_seed(rank)
    queue, probe, late = Queue(), nn.Linear(4, 1).to(device), nn.Linear(4, 1).to(device).requires_grad_(False)
    probe_optimizer = torch.optim.SGD(probe.parameters(), lr=0.01)
    model, optimizer = wrap()
    model.to(device).float()
    late(batch())
    late.load_state_dict({name: torch.ones_like(value) for name, value in late.state_dict().items()})
    own_share = torch.utils.data.Subset(torch.arange(64.0).view(16, 4) / 64, range(rank, 16, 2))
    for x in DataLoader(own_share, batch_size=3, drop_last=True):
        queue(x := x.to(device)), backbone(x), late(x)
        (model(x) + probe(x)).sum().backward()
        optimizer.step(), probe_optimizer.step()
    sharded = fully_shard(nn.Linear(4, 8).to(device))
    optimizer = torch.optim.SGD(sharded.parameters(), lr=0.01)
    for clip in nn.utils.clip_grad_norm_, lambda weights, limit: [w.grad.clamp_(-limit, limit) for w in weights]:
        optimizer.zero_grad()
        sharded(batch()).square().sum().backward()
        clip(sharded.parameters(), 0.5)
        optimizer.step(), optimizer.zero_grad()
"""


def run_job(folder, body, *, is_fixed):
    (installed := folder / "site-packages").mkdir()
    write_script(installed, FRAMEWORK, "framework.py")
    prelude = f"import sys; sys.path.append('site-packages'); import framework; FIXED = {is_fixed}\n"
    script = write_job(folder, prelude + textwrap.dedent(body))
    return script, torchsan(folder, "run", "--gpus", 2, script)


@pytest.mark.parametrize("case", FAULTS)
def test_fault_is_named_at_its_cause(tmp_path, case):
    rule, body = FAULTS[case]
    script, result = run_job(tmp_path, body, is_fixed=False)
    assert_named(result.report, rule, script)
    assert result.rules == [rule]


def test_fixed_twins_are_clean(tmp_path):
    """One job takes them in turn, each with a new network."""
    anew = "net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)).to(device)"
    _, result = run_job(tmp_path, "".join(anew + textwrap.dedent(body) for _, body in FAULTS.values()), is_fixed=True)
    assert (result.status, result.rules) == (0, [])


def test_look_alikes_are_clean(tmp_path):
    _, result = run_job(tmp_path, LOOK_ALIKES, is_fixed=True)
    assert (result.status, result.rules) == (0, [])


@pytest.mark.parametrize("keep_going", [False, True])
@pytest.mark.parametrize("layer", ["nn.Linear(4, 4)", "nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))"])
@pytest.mark.parametrize("whole", ["part", "nn.Sequential(part, nn.ReLU())"])
def test_dataparallel_inside_another(check, tmp_path, layer, whole, keep_going):
    source = f"""
        part = nn.DataParallel({layer}.cuda())
        part(torch.randn(8, 4))
        model = nn.DataParallel({whole})  # cause
        model(torch.randn(8, 4))
    """
    (finding,) = check(source, keep_going=keep_going).findings
    assert (finding.rule.id, {finding.cause.line}) == (
        "dataparallel/wrapped-twice",
        marked_lines(tmp_path / "train.py"),
    )


def test_dataparallel_again_around_the_bare_module_is_clean(check):
    source = """
        model = nn.DataParallel(nn.Linear(4, 4).cuda())
        model(torch.randn(8, 4))
        nn.DataParallel(model.module)(torch.randn(8, 4))
        nn.Sequential(model, nn.DataParallel(nn.Linear(4, 4).cuda()))(torch.randn(8, 4))
    """
    assert check(source).findings == []

"""NCCL's own order of calls, which faults end a job, and what watching the ranks costs."""

import os

import pytest
from harness import torchsan
from rank_logs import new_run, rank_log
from test_ranks import assert_named, write_job

from torchsan.runlog.ranks import Issued, Left, Waited
from torchsan.supervisor.ranks import RankWatch


def send(peer, **more):
    return Issued(0, "send", "float32[4]", 0, **{"is_blocking": False, "is_queued": True, **more}, peer=[peer, 0])


def recv(peer, **more):
    return send(peer, **more)._replace(operation="recv")


def collective(operation, group=0):
    return Issued(group, operation, "", 0)


FIRST, BATCHED = {"is_blocking": True}, {"is_queued": False}
CONNECTED = [send(1, **FIRST), Waited(0)], [recv(0, **FIRST), Waited(0)]
SOUND, RUNS_ON, FATAL = (False, False), (True, False), (True, True)
ON_REAL_GPUS = {
    "both receive first": (FATAL, [recv(1, **FIRST)], [recv(0, **FIRST)]),
    "both receive, later": (FATAL, [*CONNECTED[0], recv(1), send(1)], [*CONNECTED[1], recv(0), send(0)]),
    "both send first": (RUNS_ON, [send(1, **FIRST), Waited(0), recv(1)], [send(0, **FIRST), Waited(0), recv(0)]),
    "both send first, and later mismatch": (
        FATAL,
        [send(1, **FIRST), Waited(0), recv(1), collective("barrier")],
        [send(0, **FIRST), Waited(0), recv(0), collective("all_reduce")],
    ),
    "one sends and one receives first": (SOUND, [*CONNECTED[0], recv(1)], [*CONNECTED[1], send(0)]),
    "a batch": (SOUND, [recv(1, **BATCHED), send(1, **BATCHED)], [recv(0, **BATCHED), send(0, **BATCHED)]),
    "a batch on one side": (
        SOUND,
        [send(1, **BATCHED), send(1), recv(1)],
        [recv(0, **FIRST), recv(0), send(0)],
    ),
    "a ring of first sends": (FATAL, [send(1, **FIRST)], [send(2, **FIRST)], [send(0, **FIRST)]),
    "a first send before a barrier": (FATAL, [send(1, **FIRST)], [collective("barrier")]),
    "two of nccl's groups in two orders": (FATAL, [collective("all_reduce")], [collective("all_reduce", 1)]),
    "nccl and gloo in two orders": (
        RUNS_ON,
        [collective("all_reduce"), collective("barrier", 2)],
        [collective("barrier", 2), collective("all_reduce")],
    ),
    "a send that nobody takes": (RUNS_ON, [*CONNECTED[0], send(1), Waited(1)], [*CONNECTED[1], Left(False, 0)]),
    "a lazy group that one rank never makes": (
        SOUND,
        [collective("new_group", 1)._replace(is_blocking=False)],
        [Left(False, 0)],
    ),
}


def judged(folder, scripts, order=1, **joined):
    """Whether the logs show a fault, and whether it ends the job."""
    run = new_run(folder)
    ranks, world = RankWatch([run]), len(scripts)
    for rank, script in list(enumerate(scripts))[::order]:
        log = rank_log(run, rank, world, [[*range(world)]] * 2, backends=["nccl", "nccl", "gloo"], **joined)
        for record in script:
            log.write(record)
        ranks.catch_up()
    ranks.faults()
    ranks.catch_up()
    return bool(ranks.faults()), ranks.has_fatal_fault


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("case", ON_REAL_GPUS)
def test_job_is_ended_only_where_nccl_must_hang(tmp_path, case, order):
    expected, *scripts = ON_REAL_GPUS[case]
    assert judged(tmp_path, scripts, order) == expected


@pytest.mark.parametrize("case", ["both send first", "nccl and gloo in two orders"])
def test_rehearsal_is_ended_where_gloo_hangs(tmp_path, case):
    assert judged(tmp_path, ON_REAL_GPUS[case][1:], is_virtual=True) == FATAL


def test_rank_that_logs_no_calls_proves_nothing(tmp_path):
    run = new_run(tmp_path)
    rank_log(run, 0, 2).write(collective("barrier"))
    rank_log(run, 1, 2, logs_calls=False).write(Left(False, 0))
    ranks = RankWatch([run])
    ranks.catch_up()
    assert ranks.faults() == []


def test_log_never_writes_to_a_descriptor_that_the_script_has_taken(tmp_path):
    run, descriptors = new_run(tmp_path / "run"), range(3, 512)
    log = rank_log(run, 0, 1)
    (path,) = (tmp_path / "run" / "ranks").glob("*.jsonl")
    (ours,) = (each for each in descriptors if is_open_on(each, path))
    with open(tmp_path / "theirs", "w") as theirs:
        os.dup2(theirs.fileno(), ours)
        log.write(Left(False, 0))
        os.close(ours)
    assert ((tmp_path / "theirs").read_text(), path.read_text().count("\n")) == ("", 4)


def is_open_on(descriptor, path):
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False


@pytest.mark.parametrize(("first", "second", "runs_on"), [("irecv", "isend", False), ("isend", "irecv", True)])
def test_unbatched_exchange_is_a_deadlock(tmp_path, first, second, runs_on):
    body = f"""
        works = [dist.{first}(batch(), 1 - rank)]  # cause
        works.append(dist.{second}(batch(), 1 - rank))
        for work in works:
            work.wait()
        time.sleep({1 if runs_on else 60})
        print("went on")
    """
    script = write_job(tmp_path, body)
    result = torchsan(tmp_path, "run", "--gpus", 2, script)
    assert_named(result.report, "collective/deadlock", script)
    assert ("went on" in result.stdout) == runs_on


def test_what_nccl_allows_is_clean(tmp_path):
    body = """
        if rank == 0:
            late = dist.new_group([0, 1, 2])
        dist.all_reduce(batch())
        if rank != 0:
            late = dist.new_group([0, 1, 2])
        ring = [dist.P2POp(dist.isend, batch(), (rank + 1) % 3, late, tag=1)]
        ring.append(dist.P2POp(dist.irecv, batch(), (rank - 1) % 3, late, tag=2))
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        from torch.distributed import pipelining
        for schedule, count in (pipelining.Schedule1F1B, 1), (pipelining.ScheduleInterleaved1F1B, 2):
            group = dist.new_group()
            layers = {at: nn.Linear(4, 4).to(device) for at in range(rank, 3 * count, 3)}
            stages = [pipelining.PipelineStage(each, at, 3 * count, device, group=group) for at, each in layers.items()]
            pipeline = schedule(stages if count > 1 else stages[0], 6, loss_fn=F.mse_loss)
            rows = torch.randn(12, 4, device=device)
            optimizer = torch.optim.SGD(nn.ModuleList(layers.values()).parameters(), lr=0.01)
            for _ in range(2):
                optimizer.zero_grad()
                pipeline.step(*[rows] * (rank == 0), target=rows if rank == 2 else None)
                optimizer.step()
        dist.barrier()
    """
    result = torchsan(tmp_path, "run", "--gpus", 3, write_job(tmp_path, body, world=3))
    assert (result.status, result.report["outcome"]) == (0, "clean")


def test_each_backend_has_its_own_order(tmp_path):
    body = """
        import torch.distributed.checkpoint as dcp
        model, optimizer = wrap()
        for step in range(3):
            saving = dcp.async_save(net.state_dict(), checkpoint_id=f"saved/{step}")
            time.sleep(0.2 * rank)
            train(model, optimizer)
            dist.barrier(device_ids=[rank])
            saving.result()
        if rank == 0:
            dist.send(batch(), 1, tag=1)
        else:
            dist.recv(batch(), 0, tag=2)
        dist.all_to_all([batch(), batch()], [batch(), batch()])
        dist.barrier()
        dist.destroy_process_group()
    """
    result = torchsan(tmp_path, "run", "--gpus", 2, write_job(tmp_path, body, backend="cpu:gloo,cuda:nccl"))
    assert (result.status, result.report["outcome"]) == (0, "clean")


def test_hang_is_proved_in_groups_from_a_split(tmp_path):
    """Only NCCL splits reliably, so a stand-in makes the part, as unseen by `new_group` as a real one is."""
    body = """
        from torchsan.probe.distributed import membership
        def split(parent, ranks):
            make = dist.distributed_c10d._new_process_group_helper.__wrapped__
            return make(2, rank, ranks, "gloo", parent.get_group_store(), "part", timeout=dist.default_pg_timeout)[0]
        part = membership._split(split, dist.group.WORLD, [0, 1])
        (part if rank else dist.group.WORLD).allreduce([batch()]).wait()  # cause
    """
    script = write_job(tmp_path, body)
    assert_named(torchsan(tmp_path, "run", "--gpus", 0, script).report, "collective/deadlock", script)


def logged_kinds(run):
    return {line.split('"')[1] for log in run.glob("ranks/*.jsonl") for line in log.read_text().splitlines()}


@pytest.mark.parametrize(
    ("family", "rules", "unlogged"),
    [("collective", ["replica/weights-differ"], {"issued", "waited"}), ("replica", [], {"stepped", "fed", "model"})],
)
def test_disabled_family_logs_nothing_and_ends_no_job(tmp_path, family, rules, unlogged):
    body = f"""
        model, optimizer = wrap()
        net[0].bias.data.add_(rank)
        train(model, optimizer)
        for post in (dist.irecv, dist.isend) * {family == "collective"}:
            works = [*locals().get("works", ()), post(batch(), 1 - rank)]
        time.sleep(0.5)
        dist.barrier()
    """
    result = torchsan(tmp_path, "run", "--gpus", 2, "--run-dir", "run", "--disable", family, write_job(tmp_path, body))
    assert (result.rules, result.report["command_status"]) == (rules, 0)
    assert logged_kinds(tmp_path / "run") & {"issued", "stepped", *unlogged} == {"issued", "stepped"} - unlogged


def test_costs_of_watching_ranks(tmp_path):
    """CPU tensors stand for a GPU's: their values come through `Readings`, and a flag stands for a capture."""
    body = """
        import sys, types
        from torchsan.probe import core
        from torchsan.probe.distributed import fingerprints
        from torchsan.probe.loop.progress import Progress
        stock = fingerprints.TensorBase
        fingerprints.TensorBase = types.SimpleNamespace(get_device=stock.get_device, device=stock.device)
        fingerprints.TensorBase.is_cuda = property(lambda _: True)
        model = DDP(nn.Linear(512, 512, bias=False).bfloat16())
        optimizer = torch.optim.SGD(model.parameters(), lr=torch.tensor(0.01))
        def step():
            model(torch.randn(2, 512).bfloat16()).mean().backward()
            optimizer.step()
            dist.all_reduce(torch.ones(512, 512))
        def reads_in_step():
            reads = []
            def note(frame, event, function):
                if event == "c_call" and function.__name__ in ("item", "tolist"):
                    reads.extend([function] * frame.f_globals["__name__"].startswith("torchsan"))
            sys.setprofile(note)
            step()
            sys.setprofile(None)
            return len(reads)
        step()
        assert [reads_in_step() for _ in range(3)] == [1, 1, 1]
        with torch.profiler.profile(profile_memory=True) as profile:
            optimizer.step()
        assert max(event.cpu_memory_usage for event in profile.events()) < 512 * 512
        opened = []
        sys.addaudithook(lambda event, args: event == "open" and opened.append(args))
        for _ in range(20):
            dist.all_reduce(batch())
        assert len(opened) < 5, opened
        core.of_episode(Progress).has_captured, torch.cuda.is_current_stream_capturing = True, lambda: True
        assert reads_in_step() == 0
    """
    others = [f"--disable={family}" for family in ("numeric", "training", "memory")]
    assert torchsan(tmp_path, "run", "--gpus", 0, *others, write_job(tmp_path, body)).status == 0

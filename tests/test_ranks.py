"""Real ranks: where they part, how they drift, and how their job ends."""

import json
import signal
import socket
import subprocess
import sys
import textwrap
import time

import psutil
import pytest
from harness import TIMEOUT, command_line, marked_lines, quick_starts, torchsan, write_script

from torchsan.findings import remedies

# Forked, which spares each rank the import of torch.
JOB = """
import os, time, torch._dynamo; WORLD, BACKEND = {}, {!r}
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
def work(rank):
    device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = BACKEND if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{{os.getcwd()}}/rendezvous", rank=rank, world_size=WORLD)
    torch.manual_seed(rank)
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)).to(device)
    def wrap():
        model = DDP(net)
        return model, torch.optim.SGD(net.parameters(), lr=0.01)
    def batch():
        return torch.randn(3, 4, device=device)
    def train(model, optimizer):
        optimizer.zero_grad()
        model(batch()).sum().backward()
        optimizer.step()
{}
if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, nprocs=WORLD, start_method="fork")
"""
SKIP_BEFORE_FORWARD = """
    model, optimizer = wrap()
    for step in range(6):
        if rank == 0:
            print(step)
        if step > 100:
            continue
        if (rank, step) == (1, 3):  # cause
            continue
        train(model, optimizer)
"""
FAULTS = {
    "skip before the forward pass": ("collective/rank-left", SKIP_BEFORE_FORWARD),
    "early stop": (
        "collective/mismatch",
        """
        model, optimizer = wrap()
        for step in range(6):
            train(model, optimizer)
            if rank == 0:
                with torch.no_grad():
                    net(batch())
            if step + rank > 3:  # cause
                break
        dist.barrier()
        """,
    ),
    "features on one rank": (  # https://github.com/jinpeng0528/STAR/issues/2
        "collective/mismatch",
        """
        net.insert(1, nn.SyncBatchNorm(4).to(device))
        model, optimizer = wrap()
        train(model, optimizer)
        if rank == 0:  # cause
            with torch.no_grad():
                net(batch())
        dist.barrier()
        """,
    ),
    "swallowed error": (
        "collective/mismatch",
        """
        model, optimizer = wrap()
        for step in range(6):
            try:
                model(batch()[:, : 4 - (rank == 1 and step == 3)]).sum().backward()
            except RuntimeError:  # cause
                continue
            optimizer.step(), optimizer.zero_grad()
        dist.barrier()
        """,
    ),
    "loop length": (
        "collective/rank-left",
        """
        model, optimizer = wrap()
        for step in range(3 + rank):  # cause
            train(model, optimizer)
        dist.destroy_process_group()
        """,
    ),
    "logging on one rank": (
        "collective/rank-left",
        """
        for step in range(4):
            if step % 2 == 0:
                if rank == 0:  # cause
                    dist.all_reduce(batch())
        """,
    ),
    "parted in a caller": (
        "collective/rank-left",
        """
        def report(value):
            if value.isnan().any():
                return
            if dist.is_initialized():
                dist.all_reduce(value)
        if rank == 0:  # cause
            report(batch())
        """,
    ),
    "parted in a function that all call now and then": (
        "collective/rank-left",
        """
        def report(value):
            if rank != 0:  # cause
                return
            dist.all_reduce(value)
        def end_of(epoch):
            if epoch % 2 == 0:
                report(batch())
        end_of(0)
        """,
    ),
    "parted inside what a launcher has entered in two ways": (
        "collective/mismatch",
        """
        def reduce(value):
            if isinstance(value, torch.Tensor):
                dist.all_reduce(value)
        def work(job):
            dist.barrier()
            if job.number == 0:  # cause
                dist.broadcast(batch(), 0)
            reduce(batch())
        def launch(job):
            if job.is_parent:
                return work(job)
            return work(job)
        launch(type("Job", (), {"number": rank, "is_parent": rank == 0}))
        """,
    ),
    "metrics in two orders": (
        "collective/crossed-calls",
        """
        for name in ["loss", "accuracy"][:: 1 - 2 * rank]:
            dist.all_reduce(batch())  # cause
        """,
    ),
    "calls swapped between branches": (
        "collective/crossed-calls",
        """
        loss, norm = batch(), batch()
        if rank == 0:  # cause
            dist.all_reduce(loss)
            dist.all_reduce(norm)
        else:
            dist.all_reduce(norm)
            dist.all_reduce(loss)
        """,
    ),
    "longer decoding under fsdp": (
        "collective/mismatch",
        """
        from torch.distributed.fsdp import fully_shard
        model = fully_shard(net, reshard_after_forward=True)
        with torch.no_grad():
            for _ in range(2 + rank):  # cause
                model(batch())
        train(model, torch.optim.SGD(model.parameters()))
        """,
    ),
    "groups in two orders": (
        "collective/deadlock",
        """
        groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
        dist.all_reduce(batch(), group=groups[rank])  # cause
        """,
    ),
    "uneven gather": (
        "collective/unequal-arguments",
        """
        kept = batch()[: 1 + rank]
        dist.all_gather([torch.empty_like(kept) for _ in range(2)], kept)  # cause
        """,
    ),
    "load on one rank": (
        "replica/weights-differ",
        """
        model, optimizer = wrap()
        if rank == 0:
            net.load_state_dict({name: value + 1 for name, value in net.state_dict().items()})  # cause
        train(model, optimizer)
        """,
    ),
    "noise on the weights": (
        "replica/weights-differ",
        """
        model, optimizer = wrap()
        for _ in range(3):
            train(model, optimizer)
            net[1].weight.data.add_(torch.randn(4, device=device))  # cause
        """,
    ),
    "unfrozen after wrapping": (
        "replica/parameter-unknown-to-ddp",
        """
        net[0].requires_grad_(False)
        model, optimizer = wrap()
        train(model, optimizer)
        net[0].requires_grad_(True)  # cause
        train(model, optimizer)
        """,
    ),
    "added after wrapping": (
        "replica/parameter-unknown-to-ddp",
        """
        model, optimizer = wrap()
        net.head = nn.Linear(1, 1).to(device)  # cause
        optimizer.add_param_group({"params": net.head.parameters()})
        train(model, optimizer)
        """,
    ),
    "drift beside a metric of a weight's shape": (
        "replica/parameter-unknown-to-ddp",
        """
        model, optimizer = wrap()
        net.head = nn.Linear(1, 1).to(device)  # cause
        optimizer.add_param_group({"params": net.head.parameters()})
        for _ in range(3):
            train(model, optimizer)
            dist.all_reduce(torch.rand(4, 4, device=device))
        """,
    ),
    "a parameter outside ddp beside a large metric": (
        "replica/parameter-unknown-to-ddp",
        """
        model, optimizer = wrap()
        scale = nn.Parameter(torch.ones(1, device=device))  # cause
        optimizer.add_param_group({"params": [scale]})
        dist.all_reduce(torch.rand(10, 10, device=device))
        for _ in range(3):
            optimizer.zero_grad()
            (model(batch()) * scale).sum().backward()
            optimizer.step()
        """,
    ),
    "step skipped": (
        "replica/steps-differ",
        """
        model, optimizer = wrap()
        for step in range(5):
            optimizer.zero_grad()
            model(batch()).sum().backward()
            if (rank, step) != (1, 1):  # cause
                optimizer.step()
        """,
    ),
    "device_ids of another gpu": (
        "device/ddp-device-ids",
        """
        model = DDP(net, device_ids=[1 - rank])  # cause
        model(batch())
        """,
    ),
    "gpu tensor inside an object": (
        "device/loaded-onto-other-gpu",
        """
        dist.broadcast_object_list([batch()])  # cause
        """,
    ),
}
REMEDIES = {
    "skip before the forward pass": remedies.SKIP_SAMPLES,
    "features on one rank": "evaluate on every rank",
    "early stop": remedies.AGREE,
    "swallowed error": remedies.AGREE,
    "step skipped": remedies.AGREE,
    "parted in a function that all call now and then": remedies.AGREE,
}
AVERAGE_AT_THE_END = """
        model, optimizer = wrap()
        for step in range(3):
            with model.no_sync():
                train(model, optimizer)
        flat = nn.utils.parameters_to_vector(net.parameters()).detach() / 2
        dist.all_reduce(flat)
        nn.utils.vector_to_parameters(flat, net.parameters())
"""
CORRECT = {
    "what a rank drops is freed, and its variables stay its own": """
        import weakref
        model, optimizer = wrap()
        def remember():
            settings = locals()
            for step in range(2):
                train(model, optimizer)
            assert "step" not in settings
        vars(optimizer)
        for step in range(3):
            alive = weakref.ref(large := torch.ones(8, device=device))
            assert eval("train(model, optimizer) or step") == step
            train(model, optimizer)
            del large
            assert alive() is None
        remember()
    """,
    "local sgd": """
        model, optimizer = wrap()
        for step in range(6):
            with model.no_sync():
                train(model, optimizer)
            for parameter in net.parameters() if step % 3 == 2 else ():
                dist.all_reduce(parameter.data, dist.ReduceOp.AVG)
    """,
    "local sgd through copies": """
        model, optimizer = wrap()
        for step in range(4):
            with model.no_sync():
                train(model, optimizer)
            for parameter in net.parameters() if step % 2 else ():
                total = parameter.data.clone()
                dist.all_reduce(total)
                parameter.data.copy_(total / 2)
    """,
    "local sgd through one flat copy, only at the end": AVERAGE_AT_THE_END,
    "local sgd through one flat copy, of a model that is then dropped": f"""
        import gc, weakref
        {AVERAGE_AT_THE_END}
        alive = weakref.ref(flat.untyped_storage())
        model = optimizer = net = flat = None
        gc.collect()
        dist.barrier()
        assert alive() is None
    """,
    "a small head that is sharded over the ranks": """
        model, optimizer = wrap()
        head = nn.Linear(1, 2).to(device)
        optimizer.add_param_group({"params": head.parameters()})
        for _ in range(3):
            features, parts = model(batch()), [torch.empty(3, 1, device=device) for _ in range(2)]
            dist.all_gather(parts, features.detach())
            parts[rank] = features
            head(torch.cat(parts)).sum().backward()
            optimizer.step(), optimizer.zero_grad()
    """,
    "gradients reduced by hand": """
        for parameter in net.parameters():
            dist.broadcast(parameter.data, 0)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
        for _ in range(3):
            net(batch()).sum().backward()
            for parameter in net.parameters():
                dist.all_reduce(parameter.grad)
            optimizer.step(), optimizer.zero_grad()
    """,
    "compiled model inside ddp": """
        model = DDP(torch.compile(nn.Linear(4, 1).to(device)))
        train(model, torch.optim.SGD(model.parameters(), lr=0.01))
    """,
    "powersgd": """
        from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
        model, optimizer = wrap()
        state = power.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
        model.register_comm_hook(state, power.powerSGD_hook)
        for _ in range(12):
            train(model, optimizer)
    """,
    "one collective on two lines": """
        for step in range(4):
            if (step + rank) % 2:
                dist.all_reduce(batch())
            else:
                dist.all_reduce(torch.zeros(12, device=device))
    """,
    "shapes that only nccl takes": """
        loss, parts = batch().sum(), [torch.zeros(1, device=device) for _ in range(2)]
        dist.all_gather(parts, loss)
        stacked = torch.empty(2, 3, 4, device=device)
        dist.all_gather_into_tensor(stacked, torch.full((3, 4), float(rank), device=device))
        assert parts[rank] == loss and stacked.mean((1, 2)).tolist() == [0, 1]
    """,
    "fsdp with offloading": """
        from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel
        model = FullyShardedDataParallel(net.cpu(), device_id=rank, cpu_offload=CPUOffload(True))
        optimizer = torch.optim.Adam(model.parameters())
        train(model, optimizer)
        FullyShardedDataParallel.optim_state_dict(model, optimizer)
    """,
}
ON_NODES = """
    import torch.distributed as dist
    dist.init_process_group("nccl")
    torch.cuda.set_device(dist.get_rank() % 2)
    total = torch.ones(1, device="cuda")
    if dist.get_rank() == 3:  # cause
        dist.broadcast(total, 0)
    dist.barrier()
"""


def write_job(folder, body, world=2, backend="nccl"):
    return write_script(folder, JOB.format(world, backend, textwrap.indent(textwrap.dedent(body), "    ")))


def assert_named(report, rule, script):
    assert [(f["rule"], {f["cause"]["line"]}) for f in report["findings"]][:1] == [(rule, marked_lines(script))]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("case", FAULTS)
def test_fault_is_named_at_its_cause(tmp_path, case):
    rule, body = FAULTS[case]
    script = write_job(tmp_path, body)
    result = torchsan(tmp_path, "run", "--gpus", 2, script)
    assert_named(result.report, rule, script)
    assert (result.status, result.rules) == (1, [rule])
    fix = result.report["findings"][0]["fix"]
    assert REMEDIES[case] in fix if case in REMEDIES else "torchsan.remedies" not in fix


@pytest.mark.parametrize("body", CORRECT.values(), ids=CORRECT)
def test_correct_job_is_clean(tmp_path, body):
    result = torchsan(tmp_path, "run", "--gpus", 2, write_job(tmp_path, body))
    assert (result.status, result.report["outcome"]) == (0, "clean")


def test_a_module_that_each_rank_trains_alone_is_mentioned(tmp_path):
    body = """
        (model, optimizer), head = wrap(), nn.Linear(1, 1).to(device)
        own = torch.optim.SGD(head.parameters(), lr=0.01)  # cause
        for _ in range(3):
            own.zero_grad()
            train(lambda x: head(model(x)), optimizer)
            own.step()
    """
    result = torchsan(tmp_path, "run", "--gpus", 2, script := write_job(tmp_path, body))
    (line,) = marked_lines(script)
    assert (result.status, result.rules) == (0, [])
    assert f"the optimizer of train.py:{line} trains weights that no DDP wraps" in result.stderr


def test_a_backward_pass_that_leaves_parameters_out_is_told_from_none(tmp_path):
    body = """
        net.forward = lambda x: net[0](x) if rank else net[1](net[0](x))
        train(*wrap())
        dist.barrier()
    """
    result = torchsan(tmp_path, "run", "--gpus", 2, write_job(tmp_path, body))
    assert result.status == 1 and "rank 1's backward did not finish the averaging" in result.stderr


@pytest.mark.parametrize("case", ["early stop", "load on one rank"])
def test_plain_gloo(tmp_path, case):
    script = write_job(tmp_path, FAULTS[case][1])
    assert_named(torchsan(tmp_path, "run", "--gpus", 0, script).report, FAULTS[case][0], script)


@pytest.mark.cold
def test_compiled_ddp_model_has_no_graph_break(tmp_path):
    body = """
        model = DDP(torch.compile(net, backend="eager", fullgraph=True))
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
        for _ in range(3):
            train(model, optimizer)
    """
    result = torchsan(tmp_path, "run", "--gpus", 0, write_job(tmp_path, body))
    assert (result.status, result.rules) == (0, [])


@pytest.mark.cold
def test_collectives_within_a_compiled_step_are_logged_and_not_compiled(tmp_path):
    body = """
        import warnings
        warnings.filterwarnings("error", "Dynamo (does not know how to trace|detected a call)")
        net.register_buffer("count", torch.zeros(1))
        model, optimizer = DDP(net), torch.optim.SGD(net.parameters(), lr=0.01)
        step = torch.compile(train, backend="eager")
        for _ in range(3):
            step(model, optimizer)
    """
    result = torchsan(tmp_path, "run", "--gpus", 0, write_job(tmp_path, body))
    assert (result.status, result.rules) == (0, [])


def test_batches_keeps_the_short_batch_and_uneven_ranks(tmp_path):
    body = """
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(range(101 + 16 * rank))
        for name, data in ("even", range(1001)), ("uneven", range(2001 + 16 * rank)), ("stream", Stream()):
            loader = DataLoader(data, batch_size=4)
            sizes = [len(rows) for rows in loader]
            assert sizes[-1] == 1 and (name == "stream" or len(loader) == len(sizes))
            print(f"{name} {len(sizes)}\\n", end="", flush=True)
    """
    result = torchsan(tmp_path, "run", "--gpus", 0, "--batches", 5, write_job(tmp_path, body))
    counts = {name: [] for name in ("even", "uneven", "stream")}
    for name, count in map(str.split, result.stdout.splitlines()):
        counts[name].append(int(count))
    assert (result.status, counts["even"]) == (0, [5, 5])
    assert len(set(counts["uneven"])) == len(set(counts["stream"])) == 2
    assert max(counts["uneven"] + counts["stream"]) < 10


def test_watch_only_tells_at_once_and_ends_nothing(tmp_path):
    script = write_job(tmp_path, FAULTS["groups in two orders"][1])
    command = command_line("run", "--gpus", 2, "--watch-only", script)
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        assert any("collective/deadlock" in line for line in process.stderr)
        time.sleep(1)
        family = psutil.Process(process.pid).children(recursive=True)
        assert sum("python" in member.name() for member in family) >= 3
        process.terminate()
        process.communicate(timeout=TIMEOUT)
    assert process.returncode == 143
    wait_until(lambda: all(map(is_gone, family)))


def test_report_after_torchsan_is_killed(tmp_path):
    waiting = 'open(f"ready{rank}", "w").close()\nwhile not os.path.exists("go"):\n    time.sleep(0.05)'
    script = write_job(tmp_path, waiting + textwrap.dedent(SKIP_BEFORE_FORWARD))
    with subprocess.Popen(command_line("run", "--gpus", 0, "--run-dir", "run", script), cwd=tmp_path) as process:
        wait_until(lambda: len(list(tmp_path.glob("ready?"))) == 2)
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    (tmp_path / "go").touch()
    wait_until(lambda: all(map(is_gone, family)))
    assert_named(torchsan(tmp_path, "report", "--json", "report.json", "run").report, "collective/rank-left", script)


@pytest.mark.cold
def test_report_after_a_rank_is_killed(tmp_path):
    body = f"""
        dist.barrier()
        if rank == 1:
            time.sleep(0.5)
            os.kill(os.getpid(), {signal.SIGKILL})
        dist.all_reduce(batch())
    """
    assert torchsan(tmp_path, "run", "--gpus", 2, "--run-dir", "run", write_job(tmp_path, body)).status == 3
    report = torchsan(tmp_path, "report", "run").stderr
    assert "rank 0: waiting in `all_reduce(float32[3, 4], SUM)`" in report
    assert "rank 1: in its own code, after `barrier()`" in report


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def agent(port, *options):
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    return ["--", sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, *options]


@pytest.mark.cold
def test_elastic_restart_begins_a_new_generation(tmp_path):
    source = """
        import os
        import torch.distributed as dist
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        store, rank, world = next(dist.rendezvous("env://"))
        dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=world)
        dist.barrier()
        if (attempt, rank) == ("0", 1):
            raise SystemExit(1)
        dist.all_reduce(torch.ones(1))
    """
    result = torchsan(
        tmp_path, "run", "--gpus", 2, *agent(free_port(), "--max-restarts=1"), write_script(tmp_path, source)
    )
    assert (result.status, result.rules) == (0, ["collective/restarted"])


@pytest.mark.parametrize(
    "folders",
    [pytest.param(("shared", "shared"), marks=pytest.mark.cold), ("first", "second")],
    ids=["live", "merged"],
)
def test_two_nodes(tmp_path, folders):
    script, port = write_script(tmp_path, ON_NODES), free_port()
    commands = [
        command_line(
            "run", "--gpus", 2, "--run-dir", folder, "--json", f"{node}.json", *agent(port, "--nnodes=2"), script
        )
        for node, folder in enumerate(folders)
    ]
    with quick_starts():
        nodes = [subprocess.Popen(command, cwd=tmp_path) for command in commands]
    try:
        if folders[0] == folders[1]:
            assert [node.wait(TIMEOUT) for node in nodes] == [1, 1]
        else:
            wait_until(lambda: any(node.poll() is not None for node in nodes))
    finally:
        for node in nodes:
            node.terminate()
            node.wait(TIMEOUT)
    merged = torchsan(tmp_path, "report", "--json", "report.json", *folders).report
    live = [json.loads((tmp_path / f"{node}.json").read_text()) for node in (0, 1)] if folders[0] == folders[1] else []
    for report in merged, *live:
        assert_named(report, "collective/mismatch", script)
    assert "ranks 0-2" in merged["findings"][0]["message"]

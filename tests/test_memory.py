"""What the virtual GPUs say of their memory, and how they and the host run out of it."""

import gc

import pytest
import torch
import torch.nn.functional as F
from harness import marked_lines, watched
from torch import nn

from torchsan.findings import Outcome
from torchsan.probe import core
from torchsan.virtual.machine import host_memory

MIB = 1 << 20


def mebibytes(count, device="cuda"):
    return torch.zeros(count * MIB, dtype=torch.uint8, device=device)


def test_live_tensors_are_counted_on_their_own_gpu(two_gpus):
    kept, view = mebibytes(2), mebibytes(3, "cuda:1")[:1]
    on_host, tiny = kept.cpu(), torch.ones(1, device="cuda")
    assert [torch.cuda.memory_allocated(index) for index in (0, 1)] == [2 * MIB + 512, 3 * MIB]
    free, total = torch.cuda.mem_get_info(1)
    assert (total - free, total) == (3 * MIB, torch.cuda.get_device_properties(1).total_memory)
    del kept, view, on_host, tiny
    assert torch.cuda.memory_allocated(0) == torch.accelerator.memory_allocated(1) == 0


def test_peak_is_known_before_anyone_asks_and_can_be_reset(two_gpus):
    (mebibytes(2) + 1).cpu()
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (0, 4 * MIB)
    torch.cuda.reset_peak_memory_stats()
    mebibytes(1)
    assert torch.cuda.max_memory_allocated() == 1 * MIB
    assert "1024 KiB" in torch.cuda.memory_summary()


def test_counting_rests_after_the_first_steps_and_catches_up_when_asked(two_gpus):
    layer = nn.Linear(128, 128, bias=False, device="cuda")
    optimizer = torch.optim.SGD(layer.parameters())
    for _ in range(3):
        optimizer.step()
    assert core.current.on_stamp is None
    loss = (layer.weight * 2).sin().sum()  # Only the graph holds the product.
    gc.collect()  # Tensors that earlier tests left behind are found too.
    with_graph = torch.cuda.memory_allocated()
    del loss
    assert with_graph - torch.cuda.memory_allocated() == layer.weight.nbytes + 512


def test_resized_storage_is_counted_anew(two_gpus):
    shard = mebibytes(2)
    shard.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() == 0
    shard.resize_(3 * MIB)
    assert torch.cuda.memory_allocated() == 3 * MIB


def test_attention_does_not_count_the_scores_that_cuda_never_stores(two_gpus):
    query = torch.ones(1, 1, 512, 8, device="cuda", dtype=torch.float16, requires_grad=True)
    output = F.scaled_dot_product_attention(query, query, query, dropout_p=0.1)
    output.sum().backward()
    assert torch.cuda.max_memory_allocated() < 8 * query.nbytes < 512 * 512


def test_out_of_memory_names_the_line_that_holds_the_most(check, tmp_path):
    verdict = check(
        """
        model, history = nn.Linear(512, 512).cuda(), []
        for _ in range(100):
            batch = torch.ones(128, 512, device="cuda")
            history.append(model(batch).detach())  # cause
        """,
        gpu_memory=8 * MIB,
    )
    (finding,) = verdict.findings
    assert (finding.rule.id, {finding.cause.line}) == ("device/out-of-memory", marked_lines(tmp_path / "train.py"))
    assert finding.cause.text == "holds 6.50 MiB, in 26 tensors"
    assert finding.trail[0].text == "holds 1.00 MiB, in 2 tensors"


def test_search_for_the_largest_batch_is_clean(check, capsys):
    verdict = check(
        """
        model, size = nn.Linear(256, 256).cuda(), 1 << 40
        optimizer = torch.optim.SGD(model.parameters())
        while True:
            try:
                model(torch.ones(size, 256, device="cuda")).sum().backward()
                break
            except torch.cuda.OutOfMemoryError as error:
                assert str(error).startswith("CUDA out of memory. Tried to allocate")
                size = min(size // 2, 8192)
        optimizer.step()
        print(size)
        """,
        gpu_memory=6 * MIB,
    )
    assert (verdict.outcome, capsys.readouterr().out) == (Outcome.CLEAN, "2048\n")


def test_process_fraction_is_a_limit(tmp_path):
    with watched(tmp_path, 1, gpu_memory=8 * MIB):
        torch.cuda.set_per_process_memory_fraction(0.5)
        kept = mebibytes(3)
        with pytest.raises(torch.OutOfMemoryError):
            kept + 1


@pytest.mark.parametrize(
    ("left", "line"),
    [
        (300 * MIB, "torch.zeros(100, 1024, 1024, device='cuda')"),
        (300 * MIB, "nn.Linear(4096, 4096)"),
        (100 * MIB, "torch.ones(4096, 1).cuda() + torch.ones(4096).cuda()"),
        (None, "torch.ones(1).cuda().expand(1 << 58) + 1"),
    ],
)
def test_run_stops_before_the_host_runs_out(check, monkeypatch, left, line):
    monkeypatch.setattr(host_memory, "available_memory", lambda: left)
    verdict = check(line, gpu_memory=1 << 62)
    (problem,) = verdict.problems
    assert (verdict.outcome, problem.where.line) == (Outcome.UNSUPPORTED, 2)
    assert "own memory is running out, at an allocation of" in problem.message and "--full-size" in problem.fix


def test_container_limit_bounds_the_hosts_memory(tmp_path, monkeypatch):
    files = {"meminfo": "MemAvailable:  9000 kB\nSwapFree: 1000 kB\n", "memory.max": "max\n", "memory.current": "700\n"}
    for name, text in {**files, "memory.stat": "anon 600\ninactive_file 60\nactive_file 40\n"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_memory, "MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(host_memory, "CGROUP", tmp_path)
    assert host_memory.available_memory() == 10_000 << 10
    (tmp_path / "memory.max").write_text("1000\n")
    assert host_memory.available_memory() == 400


def test_nothing_of_a_finished_training_is_counted(check):
    verdict = check("""
        import gc
        def train():
            model = nn.Linear(4, 4).cuda()
            optimizer = torch.optim.Adam(model.parameters())
            for _ in range(3):
                model(torch.ones(2, 4).cuda()).sum().backward()
                optimizer.step(), optimizer.zero_grad()
            model.load_state_dict(model.state_dict())
            optimizer.load_state_dict(optimizer.state_dict())
        gc.collect()
        torch.cuda.reset_peak_memory_stats()  # A count that resumes would find what other tests have left.
        train()
        gc.collect()
        assert torch.cuda.memory_allocated() == 0
    """)
    assert (verdict.has_failed, verdict.problems) == (False, [])

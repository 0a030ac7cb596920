"""What torchsan does on real GPUs, against a strict stand-in for CUDA."""

import contextlib
import gc
import itertools
import multiprocessing
import weakref

import pytest
import torch
import torch.nn.functional as F
from harness import watched
from strict_cuda import strict_cuda
from torch import nn
from torch.utils.data import DataLoader, Dataset

from torchsan.numeric.tape import calls
from torchsan.probe.cuda import defects
from torchsan.supervisor import judge


@pytest.fixture
def cuda(tmp_path):
    with strict_cuda(tmp_path, 2) as stand_in:
        yield stand_in


@contextlib.contextmanager
def watched_clean(folder, cuda):
    with watched(folder, 0) as (run, _):
        yield
    verdict = judge([run])
    found = [each for each in verdict.findings if each.rule.id != "training/no-loss-scale"]  # True of plain float16.
    assert (found, verdict.problems, cuda.misuses) == ([], [], [])


def trainer(*layers, dtype=torch.float32):
    """Return a model, and a function that makes one step from micro-batches."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), *layers).to("cuda", dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step(*batches, before_update=lambda: None):
        optimizer.zero_grad()
        for batch in batches or [torch.randn(4, 8)]:
            output = model(batch.to("cuda", dtype, non_blocking=True)).float()
            (F.mse_loss(output, torch.randn_like(output)) / max(len(batches), 1)).backward()
        before_update()
        optimizer.step()

    return model, step


def waits_in(cuda, step, steps=8):
    totals = [cuda.waits, *(step() or cuda.waits for _ in range(steps))]
    return [after - before for before, after in itertools.pairwise(totals)]


def test_the_stand_in_counts_waits_and_refuses_what_cuda_refuses(cuda):
    values = torch.ones(2, device="cuda")
    values.sum().item(), values.tolist(), values.cpu().tolist()
    assert cuda.waits == 3
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        values.tolist()
    (child := multiprocessing.get_context("fork").Process(target=lambda: values + 1)).start()
    child.join()
    for fail in lambda: values[torch.tensor([2]).cuda()], values.sum:
        with pytest.raises(RuntimeError, match="device-side assert"):
            fail()
    assert cuda.misuses == ["tolist in a capture", "add after a fork", "sum after an assert"]


@pytest.mark.parametrize(("micro_batches", "dtype"), [(1, torch.float32), (8, torch.bfloat16), (8, torch.float16)])
def test_a_step_waits_once_and_a_sampled_one_three_times_at_most(tmp_path, cuda, micro_batches, dtype):
    with watched_clean(tmp_path, cuda):
        _, step = trainer(nn.BatchNorm1d(8), nn.Dropout(0.1), dtype=dtype)
        waits = waits_in(cuda, lambda: step(*torch.randn(micro_batches, 4, 8)), 6)
    assert (waits[3], waits[5], max(waits)) == (1, 1, 3), waits


def test_gradients_that_the_script_edits_cost_no_further_wait(tmp_path, cuda):
    def clip():
        for weight in model.parameters():
            weight.grad.clamp_(-1, 1)

    with watched_clean(tmp_path, cuda):
        model, step = trainer()
        assert waits_in(cuda, lambda: step(before_update=clip))[5:] == [1, 1, 1]


def test_slices_of_a_large_data_set_cost_no_further_wait(tmp_path, cuda, monkeypatch):
    monkeypatch.setattr(calls, "MOST_KEPT_BYTES", 4096)
    with watched_clean(tmp_path, cuda):
        data, model = torch.randn(1024, 8, device="cuda"), nn.Linear(8, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def step():
            optimizer.zero_grad()
            for start in range(0, 16, 4):
                (model(data[start : start + 4]).square().mean() / 4).backward()
            optimizer.step()

        assert waits_in(cuda, step)[5:] == [1, 1, 1]


def test_a_batch_does_not_keep_its_shard_alive_and_a_nan_in_it_is_still_traced(tmp_path, cuda, monkeypatch):
    monkeypatch.setattr(calls, "MOST_KEPT_BYTES", 4096)
    with watched(tmp_path, 0) as (run, _):
        model, shard = nn.Linear(8, 1).cuda(), torch.zeros(64, 4, 8, device="cuda")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        memory, batch = weakref.ref(shard.untyped_storage()), next(iter(DataLoader(shard, batch_size=None)))
        model(batch.log()).mean().backward()
        del shard, batch
        assert memory() is None
        optimizer.step()
    (finding,) = judge([run]).findings
    assert (finding.rule.id, "log" in finding.message) == ("numeric/non-finite-value", True)


def test_no_temporary_has_the_size_of_a_parameter(tmp_path):
    with watched(tmp_path, 0):
        weight = nn.Parameter(torch.ones(256, 256, dtype=torch.bfloat16))
        optimizer = torch.optim.SGD([weight], lr=0.1)
        weight.sum().backward()
        with torch.profiler.profile(profile_memory=True) as profile:
            optimizer.step()
    assert max(event.cpu_memory_usage for event in profile.events()) < weight.numel()


class Augmented(Dataset):
    pad = nn.ZeroPad1d(1)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.pad(torch.rand(1, 6))[0]


def test_forked_workers_neither_use_nor_free_anything_of_the_gpu(tmp_path, cuda):
    with watched_clean(tmp_path, cuda):
        step = trainer(nn.BatchNorm1d(8))[1]
        for _ in range(2):
            for batch in DataLoader(Augmented(), 4, num_workers=1, pin_memory=True, multiprocessing_context="fork"):
                step(batch)
            del batch


@pytest.mark.parametrize("kind", ["cuda", "accelerator"])
@pytest.mark.parametrize("disable", [(), ("numeric",)])
def test_a_captured_step_holds_nothing_of_ours(tmp_path, cuda, kind, disable):
    def capture():
        (_, step), batch = trainer(nn.BatchNorm1d(8)), torch.randn(4, 8, device="cuda")
        step(batch)
        cuda.captured = []
        with torch.cuda.graph(torch.cuda.CUDAGraph() if kind == "cuda" else torch.accelerator.Graph()):
            step(batch)
        step(batch)
        return cuda.captured

    plain = capture()
    with watched(tmp_path, 0, disable=disable) as (run, _):
        assert capture() == plain != []
    assert (judge([run]).problems, cuda.misuses) == ([], [])


def test_after_a_device_side_assert_the_gpu_is_left_alone_and_the_script_is_blamed(check, cuda):
    source = """
        model = nn.Sequential(nn.Embedding(4, 4), nn.BatchNorm1d(4)).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for last in 2, 3, 4:
            optimizer.zero_grad()
            model(torch.tensor([0, last]).cuda()).square().mean().backward()
            optimizer.step()
    """
    verdict = check(source, gpus=0)
    assert [finding.rule.id for finding in verdict.findings] == ["portability/device-side-assert"]
    assert (verdict.problems, cuda.misuses) == ([], [])


def test_an_assert_that_surfaces_in_our_own_wait_is_not_our_fault(tmp_path, cuda):
    with watched(tmp_path, 0) as (run, ended_by):
        _, step = trainer()
        with pytest.raises(RuntimeError, match="device-side assert") as caught:
            step(before_update=lambda: setattr(cuda, "is_lost", True))
        ended_by(caught.value)
    assert (judge([run]).problems, len(cuda.misuses)) == ([], 1)  # The optimizer's own.


def test_a_known_defect_is_seen_and_nested_attention_passes(tmp_path, cuda):
    heads = torch.nested.nested_tensor([torch.ones(2, 5, 8), torch.ones(2, 3, 8)])
    call = {"query": heads, "key": heads, "value": heads, "attn_bias": None}
    with watched(tmp_path, 0) as (run, _):
        defects.look_for([each for each in defects.DEFECTS if each.operator == defects.EFFICIENT_ATTENTION], call)
        assert torch.arange(3, device="cuda").tolist() == [0, 1, 2]
        scores = torch.rand(2, 50, device="cuda", requires_grad=True)
        F.multilabel_margin_loss(scores, torch.full((2, 50), 40, device="cuda"))
    verdict = judge([run])
    assert ([each.rule.id for each in verdict.findings], verdict.problems) == (["portability/known-kernel-defect"], [])


def test_running_out_of_memory_in_a_replica_starts_no_second_run_and_keeps_nothing(tmp_path, cuda):
    activations = []

    class Hungry(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            activations.append(weakref.ref(hidden))
            if len(activations) <= 2:  # The memory is free again for a second run.
                raise torch.OutOfMemoryError("CUDA out of memory")
            return hidden

    with watched_clean(tmp_path, cuda):
        model = nn.DataParallel(Hungry(2, 2).cuda())
        with contextlib.suppress(torch.OutOfMemoryError):
            model(torch.ones(8, 2))
        assert len(activations) == 2
        gc.collect()
        assert [each() for each in activations] == [None, None]
        assert len(model(torch.ones(4, 2))) == 4

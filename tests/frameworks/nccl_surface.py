"""Every collective that NCCL has, with the values that it must give on two ranks, and what NCCL refuses."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

rank = int(os.environ["LOCAL_RANK"])
gpu, other, Op = torch.device("cuda", rank), 1 - rank, dist.ReduceOp
torch.cuda.set_device(gpu)
options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
options.config.max_ctas = 8
dist.init_process_group("nccl", device_id=gpu, pg_options=options)


def t(*values, dtype=torch.float32):
    return torch.tensor(values, device=gpu).to(dtype)


def gives(tensor, *values):
    assert tensor.device == gpu
    assert tensor.float().flatten().tolist() == list(values), (tensor, values)


def reductions():
    for op, result in [(Op.SUM, 7), (Op.PRODUCT, 10), (Op.MIN, 2), (Op.MAX, 5), (Op.AVG, 3.5)]:
        for dtype in torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.uint8:
            expected = result if dtype.is_floating_point else int(result)
            dist.all_reduce(everywhere := t(2 + 3 * rank, dtype=dtype), op)
            gives(everywhere, expected)
            dist.reduce(at_root := t(2 + 3 * rank, dtype=dtype), 0, op)
            gives(at_root, expected if rank == 0 else 5)
            whole = t(2 + 3 * rank, 2 + 3 * rank, dtype=dtype)
            dist.reduce_scatter_tensor(share := t(0, dtype=dtype), whole, op)
            gives(share, expected)
            dist.reduce_scatter(share := t(0, dtype=dtype), list(whole.chunk(2)), op)
            gives(share, expected)
            gives(whole, 2 + 3 * rank, 2 + 3 * rank)
    dist.all_reduce(flags := t(1, rank, 0, dtype=torch.bool))
    gives(flags.view(torch.uint8), 1, 1, 0)
    dist.all_reduce(wave := t(rank + 1j, dtype=torch.complex64))
    gives(torch.view_as_real(wave), 1, 2)


def scaled_sums():
    for factor in 0.5, t(0.5):
        dist.all_reduce(total := t(2 + rank), dist._make_nccl_premul_sum(factor), async_op=True).wait()
        gives(total, 2.5)
        dist.reduce_scatter_tensor(share := t(0), whole := t(2, 4), dist._make_nccl_premul_sum(factor))
        gives(share, 2 + 2 * rank)
        gives(whole, 2, 4)


def movements():
    for dtype in torch.float32, torch.bfloat16, torch.bool, torch.float8_e4m3fn:
        mine = t(rank, dtype=dtype)
        dist.all_gather(parts := [t(1, dtype=dtype), t(0, dtype=dtype)], mine)
        gives(torch.cat(parts), 0, 1)
        dist.all_gather_into_tensor(stacked := t([1], [0], dtype=dtype), mine)
        gives(stacked, 0, 1)
        dist.broadcast(copy := mine.clone(), 1)
        gives(copy, 1)
        dist.scatter(copy, parts if rank == 0 else None)
        gives(copy, rank)
        dist.gather(t(other, dtype=dtype), parts if rank == 0 else None)
        gives(torch.cat(parts), other, rank)
        dist.all_to_all_single(stacked, t([rank], [rank], dtype=dtype))
        gives(stacked, 0, 1)


def unequal_sizes():
    dist.all_gather(parts := [t(0), t(0, 0)], t(*[rank + 1] * (rank + 1)))
    gives(torch.cat(parts), 1, 2, 2)
    dist.reduce_scatter(share := t(*[0] * (rank + 1)), parts)
    gives(share, *[[2], [4, 4]][rank])
    dist.all_to_all(received := [share.clone(), share.clone()], [t(rank), t(rank, rank)])
    gives(torch.cat(received), *[[0, 1], [0, 0, 1, 1]][rank])


def futures():
    (total,) = dist.all_reduce(t(rank), async_op=True).get_future().wait()
    gives(total, 1)
    future = dist.reduce_scatter_tensor(share := t(0), t(1, 2), async_op=True).get_future()
    gives(future.then(lambda _: share + 1).wait(), 3 + 2 * rank)
    gives(functional.all_reduce(t(rank), "avg", dist.group.WORLD) + 0, 0.5)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(gpu))
    model.register_comm_hook(None, default_hooks.bf16_compress_hook)
    model(t([rank])).sum().backward()
    gives(model.module.weight.grad, 0.5)


def coalescing():
    with dist._coalescing_manager(device=gpu, async_ops=True) as manager:
        dist.broadcast(first := t(rank), 0, async_op=True)
        dist.broadcast(second := t(rank), 1, async_op=True)
    manager.wait()
    with dist._coalescing_manager(device=gpu):
        dist.all_reduce(first)
        dist.all_reduce(second)
    gives(torch.cat([first, second]), 0, 2)


def peers():
    exchange = [dist.P2POp(dist.isend, t(rank), other), dist.P2POp(dist.irecv, received := t(9), other)]
    for work in dist.batch_isend_irecv(exchange):
        work.wait()
    gives(received, other)
    if rank == 0:
        dist.isend(t(7), 1, tag=1)  # Nobody waits for it, and nobody need.
        dist.send_object_list([{"loss": 0.5}], 1)
    else:
        dist.recv(received, 0, tag=2)
        dist.recv_object_list(objects := [None], 0)
        assert (received.item(), objects) == (7, [{"loss": 0.5}])


def groups():
    assert dist.get_backend() == "nccl"
    alone = dist.split_group(split_ranks=[[0], [1]])
    dist.all_reduce(mine := t(rank), group=alone)
    gives(mine, rank)
    grid = dist.init_device_mesh("cuda", (1, 2), mesh_dim_names=("outer", "inner"))
    dist.all_reduce(mine, group=grid.get_group("inner"))
    gives(mine, 1)
    dist.all_gather_object(names := [None, None], f"rank {rank}")
    assert names == ["rank 0", "rank 1"]
    dist.barrier(device_ids=[rank])


def refusals():
    for kind, text, call in [
        (ValueError, "Tensors must be contiguous", lambda: dist.all_reduce(t([1, 2], [3, 4]).T)),
        (ValueError, "Tensors must be contiguous", lambda: dist.all_gather([t(0, 0), t(0, 0)], t(1, 2, 3)[::2])),
        (ValueError, "Tensors must be CUDA and dense", lambda: dist.broadcast(t(1).to_sparse(), 0)),
        (ValueError, "Cannot use ReduceOp.BOR with NCCL", lambda: dist.all_reduce(t(1).long(), Op.BOR)),
        (TypeError, "not supported for NCCL process group: Short", lambda: dist.broadcast(t(1).short(), 0)),
        (RuntimeError, "does not support recvAnysource", lambda: dist.recv(t(1))),
        (RuntimeError, "No backend type associated with device type cpu", lambda: dist.all_reduce(torch.ones(1))),
        (ValueError, "GLOO", dist.monitored_barrier),
    ]:
        with torch.no_grad(), pytest.raises(kind, match=text):
            call()
    dist.all_reduce(torch.ones(1, 2, 3, 3, device=gpu).to(memory_format=torch.channels_last))


for part in reductions, scaled_sums, movements, unequal_sizes, futures, coalescing, peers, groups, refusals:
    part()
    print(f"<{part.__name__} ran>")
dist.destroy_process_group()

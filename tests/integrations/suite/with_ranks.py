"""Tests that start ranks. They must come first, because a fork cannot use GPUs that its parent has used."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist


def work(rank, folder, skips):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    total = torch.ones(1, device="cuda")
    if not (skips and rank):  # cause
        dist.all_reduce(total)
    dist.broadcast(total, 0)
    assert total.item() == 2
    dist.destroy_process_group()


def start(folder, skips, method="fork"):
    torch.multiprocessing.start_processes(work, (folder, skips), nprocs=2, start_method=method)


def test_ranks_hang(tmp_path):
    start(tmp_path, skips=True)


def test_ranks_agree(tmp_path):
    start(tmp_path, skips=False)


@pytest.mark.torchsan(expect="collective")
def test_ranks_hang_as_expected(tmp_path):
    start(tmp_path, skips=True)


def test_this_process_hangs_with_a_spawned_rank(tmp_path):
    with mock.patch.dict(os.environ, clear=True):
        peer = torch.multiprocessing.get_context("spawn").Process(target=work, args=(1, tmp_path, True))
        peer.start()
    try:
        work(0, tmp_path, True)
    finally:
        peer.join()
        dist.destroy_process_group()


class TestLastingGroup:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def group():
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        yield
        dist.destroy_process_group()

    @pytest.mark.parametrize("time", ["first", "again"])
    def test_lasting_group(self, time):
        dist.all_reduce(torch.ones(1, device="cuda"))

"""A child is forked before the parent has touched CUDA, so both may use it.

gpus: 1
launch: python
"""

import torch
import torch.multiprocessing as mp


def trial(results):
    torch.manual_seed(0)
    x = torch.ones(4, device="cuda")
    results.put((str(x.device), (x * 2).sum().item()))


if __name__ == "__main__":
    torch.manual_seed(0)
    assert not torch.cuda.is_initialized()
    context = mp.get_context("fork")
    results = context.Queue()
    child = context.Process(target=trial, args=(results,))
    child.start()
    assert results.get(timeout=30) == ("cuda:0", 8.0)
    child.join()
    assert child.exitcode == 0
    assert torch.ones(1).cuda().is_cuda

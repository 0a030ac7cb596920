"""A forked process pool scores candidates on the GPU after the parent has used it.

rule: device/cuda-in-forked-process
gpus: 1
launch: python
"""

import sys

import numpy as np
import torch
import torch.multiprocessing as mp

FIXED = "--fixed" in sys.argv


def fitness(seed):
    weights = np.random.default_rng(seed).normal(size=(4, 4))
    w = torch.tensor(weights, dtype=torch.float32, device="cuda")  # cause
    return (w @ w.T).trace().item()


if __name__ == "__main__":
    print("baseline", fitness(0))
    context = mp.get_context("spawn" if FIXED else "fork")  # cause
    with context.Pool(1) as pool:  # cause
        print("best", max(pool.map(fitness, range(1, 4))))
        pool.close()
        pool.join()

"""A fault while the file is imported."""

import torch
from in_process import leave_gpu

if torch.cuda.is_available():
    leave_gpu()


def test_first_after_the_import():
    pass


def test_second_after_the_import():
    pass

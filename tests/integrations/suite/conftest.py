import torch

HAD_GPUS = torch.cuda.is_available()


def pytest_report_header():
    return f"conftest.py saw GPUs: {HAD_GPUS}"

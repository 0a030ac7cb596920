"""The names that the manual lets a program import."""

import importlib

import pytest

REMEDIES = "InRange", "MaxNorm", "NonNegative", "RebalancedSampler", "SampleSkipper", "agree", "multilabel_margin_loss"
PUBLIC = [("torchsan", "watch"), ("torchsan", "load_ipython_extension"), *(("torchsan.remedies", n) for n in REMEDIES)]


@pytest.mark.parametrize(("module", "name"), PUBLIC)
def test_public_name_can_be_imported(module, name):
    assert getattr(importlib.import_module(module), name).__name__ == name

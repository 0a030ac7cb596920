"""The remedies that findings show run as they stand, and do what they say."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchsan.findings import remedies

GIVES = {
    "SKIP_SAMPLES": lambda x, model, **_: len(x) == 6 and model.weight.grad.any(),
    "TOKEN_MEAN": lambda x, model, **_: len(x) == 12 and model.weight.grad.any(),
    "AGREE": lambda condition, **_: condition is True,
    "NON_NEGATIVE_WEIGHTS": lambda model, **_: model.weight.min() >= 0,
    "MULTILABEL_MARGIN_LOSS": lambda loss, scores, target, **_: loss.isclose(F.multilabel_margin_loss(scores, target)),
}


@pytest.mark.parametrize("name", [name for name in vars(remedies) if name.isupper()])
def test_remedy_of_a_finding_runs(name):
    torch.manual_seed(0)
    model, x, y = nn.Linear(4, 3), torch.randn(12, 4), torch.arange(12) % 3
    names = {"F": F, "model": model, "optimizer": torch.optim.SGD(model.parameters())}
    names |= {"x": x, "y": y, "keep": torch.arange(12) < 6, "condition": torch.tensor(True)}
    names |= {"scores": model(x), "target": F.pad(y[:, None], (0, 2), value=-1)}
    exec(getattr(remedies, name), names)
    assert GIVES[name](**names)

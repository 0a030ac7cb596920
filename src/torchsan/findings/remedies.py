"""The code with which findings recommend `torchsan.remedies`. The tests run each of these as it stands."""

SKIP_SAMPLES = """\
from torchsan.remedies import SampleSkipper
skipper = SampleSkipper(model, optimizer)  # Once. The rest is a step, on every rank.
x, y = skipper.select((x, y), keep)  # One bool per sample, or one for the batch.
skipper.mean(F.cross_entropy(model(x), y, reduction="none")).backward()
skipper.finish()  # Under Lightning, in `on_before_optimizer_step`.
optimizer.step()"""

AGREE = """\
from torchsan.remedies import agree
condition = agree(condition, "any")  # Or "all" or "rank0". Every rank calls it, and gets one answer."""

NON_NEGATIVE_WEIGHTS = """\
from torchsan.remedies import NonNegative
constraint = NonNegative(model)
constraint.initialize(x)  # In place of the clamp. One real batch sets each layer's scale.
constraint.enforce(optimizer)  # Holds after every step."""

MULTILABEL_MARGIN_LOSS = """\
from torchsan.remedies import multilabel_margin_loss
loss = multilabel_margin_loss(scores, target)"""

TOKEN_MEAN = """\
from torchsan.remedies import SampleSkipper
skipper = SampleSkipper(model, optimizer)  # Once. The rest is a step, on every rank.
x, y = skipper.select((x, y), True)
losses = F.cross_entropy(model(x), y, reduction="none")
skipper.mean(losses, where=y != -100).backward()
skipper.finish()  # After the last micro-batch.
optimizer.step()"""

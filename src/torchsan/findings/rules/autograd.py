"""Rules for errors from the graph or the scaler, whose message hides the cause."""

from torchsan.findings.rule import Rule, Severity

MODIFIED_IN_PLACE = Rule(
    "autograd/modified-in-place",
    Severity.ERROR,
    "A tensor that backward needs was changed in place",
    "An operation saves inputs or results for its derivative. A later write, by the script, an optimizer's step or "
    "DDP's broadcast of buffers, destroys them. The error comes only in backward, and names neither line.",
    wrong="out = out.relu()\nout += skip",
    right="out = out.relu()\nout = out + skip",
)
FORBIDDEN_WRITE = Rule(
    "autograd/forbidden-write",
    Severity.ERROR,
    "A weight, or a view that autograd cannot follow, is changed in place",
    "Autograd cannot record a write to a leaf that requires a gradient, to a view of one, or to a result of `split`, "
    "`chunk`, `unbind` or a custom Function.",
    wrong="head.bias[0] += prior",
    right="with torch.no_grad():\n    head.bias[0] += prior",
)
HALF_GRADIENTS = Rule(
    "autograd/half-gradients",
    Severity.ERROR,
    "GradScaler is given float16 weights to train",
    "Their gradients are float16 too, and would underflow as they are unscaled. Mixed precision keeps the trained "
    "weights in float32, and lets autocast choose each operation's dtype.",
    wrong="model.half()",
    right='with torch.autocast("cuda", torch.float16):\n    ...',
)

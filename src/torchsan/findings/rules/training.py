"""Rules for programs that run, and learn wrongly or not at all."""

from torchsan.findings.rule import Rule, Severity

NOT_OPTIMIZED = Rule(
    "training/not-optimized",
    Severity.WARNING,
    "A parameter gets gradients, and is in no optimizer",
    "It stays at its random start. Parameters that were loaded or trained before are taken to be left out on purpose.",
    wrong="optimizer = SGD(model.parameters())",
    right="optimizer = SGD([*model.parameters(), *criterion.parameters()])",
)
REPLACED_PARAMETER = Rule(
    "training/replaced-parameter",
    Severity.WARNING,
    "A layer was replaced after the optimizer was built",
    "The optimizer keeps the old tensors, which get no gradient, and knows nothing of the new ones.",
    wrong="optimizer = Adam(model.parameters())\nmodel.fc = nn.Linear(512, 10)",
    right="model.fc = nn.Linear(512, 10)\noptimizer = Adam(model.parameters())",
)
NEVER_STEPS = Rule(
    "training/never-steps",
    Severity.WARNING,
    "An optimizer never steps",
    "Its parameters get gradients, and stay as they are.",
    wrong="loss.backward()\noptimizer.step",
    right="loss.backward()\noptimizer.step()",
)
GRADIENTS_NOT_CLEARED = Rule(
    "training/gradients-not-cleared",
    Severity.WARNING,
    "Gradients are never cleared",
    "`backward` adds to `.grad`, so each step applies the sum of all gradients so far.",
    wrong="loss.backward()\noptimizer.step()",
    right="loss.backward()\noptimizer.step()\noptimizer.zero_grad()",
)
GRADIENTS_DROPPED = Rule(
    "training/gradients-dropped",
    Severity.WARNING,
    "Gradients are cleared before a step has used them",
    "A step uses only what has been added to `.grad` since it was last cleared.",
    wrong="for part in parts:\n    optimizer.zero_grad()\n    loss_of(part).backward()\noptimizer.step()",
    right="optimizer.zero_grad()\nfor part in parts:\n    loss_of(part).backward()\noptimizer.step()",
)
SCALED_GRADIENTS = Rule(
    "training/scaled-gradients",
    Severity.WARNING,
    "Gradients are clipped or applied while they carry the loss scale",
    "A GradScaler multiplies all gradients by its scale, until `unscale_` or its own `step` divides them again.",
    wrong="clip_grad_norm_(weights, 1.0)\nscaler.step(optimizer)",
    right="scaler.unscale_(optimizer)\nclip_grad_norm_(weights, 1.0)\nscaler.step(optimizer)",
)
CLIP_WITHOUT_EFFECT = Rule(
    "training/clip-without-effect",
    Severity.WARNING,
    "Gradient clipping changes no update",
    "Clipping works between `backward` and `step`. `parameters()` is a generator, and can be gone through only once.",
    wrong="optimizer.step()\nclip_grad_norm_(model.parameters(), 1.0)",
    right="clip_grad_norm_(model.parameters(), 1.0)\noptimizer.step()",
)
GRADIENTS_UNDERFLOW = Rule(
    "training/gradients-underflow",
    Severity.WARNING,
    "float16 gradients underflow",
    "float16 loses precision below 6e-5, and has only zero below 6e-8. A loss scale lifts gradients above that.",
    wrong="loss.backward()",
    right="scaler.scale(loss).backward()",
)
NO_LOSS_SCALE = Rule(
    "training/no-loss-scale",
    Severity.NOTE,
    "Gradients are computed in float16 with no GradScaler",
    "Few of them underflowed in the first steps, but gradients shrink as a model learns.",
    wrong="loss.backward()",
    right="scaler.scale(loss).backward()",
)
WRONG_LOSS_INPUT = Rule(
    "training/wrong-loss-input",
    Severity.WARNING,
    "A loss gets probabilities in the place of logits, or the reverse",
    "`cross_entropy` and `binary_cross_entropy_with_logits` take raw scores. `nll_loss` and `kl_div` take "
    "log-probabilities across the classes.",
    wrong="F.cross_entropy(scores.softmax(1), labels)",
    right="F.cross_entropy(scores, labels)",
)
BROADCAST_LOSS = Rule(
    "training/broadcast-loss",
    Severity.WARNING,
    "A loss pairs each sample with every other",
    "`[N, 1]` and `[N]` broadcast to `[N, N]`, and a mean hides it. The best prediction is then the same for all.",
    wrong="(model(x) - y).square().mean()",
    right="(model(x).squeeze(1) - y).square().mean()",
)

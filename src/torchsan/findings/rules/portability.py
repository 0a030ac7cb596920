"""Legal on the CPU, but refused or different on CUDA."""

from torchsan.findings.rule import Rule, Severity

UNSUPPORTED_DTYPE = Rule(
    "portability/unsupported-dtype",
    Severity.ERROR,
    "CUDA has no kernel for this operation and dtype",
    "The CPU multiplies, convolves and pools integers, resizes uint8 images smoothly and has `histogram`. CUDA does "
    "none of these, and its half-precision FFT takes only powers of two. float64 holds every integer up to 2**53 "
    "exactly.",
    wrong="paths = adjacency @ adjacency",
    right="paths = (adjacency.double() @ adjacency.double()).long()",
)
BANNED_UNDER_AUTOCAST = Rule(
    "portability/banned-under-autocast",
    Severity.ERROR,
    "CUDA autocast refuses this operation",
    "The gradient of binary cross-entropy on probabilities does not fit in float16, so CUDA autocast refuses the "
    "operation, even for float32 inputs. The form that takes logits is safe.",
    wrong="F.binary_cross_entropy(logits.sigmoid(), targets)",
    right="F.binary_cross_entropy_with_logits(logits, targets)",
)
INDEX_OUT_OF_RANGE = Rule(
    "portability/index-out-of-range",
    Severity.ERROR,
    "An index or a label is out of range",
    "The CPU raises an error that names the value. CUDA trips an assert inside the kernel, and reports it at some "
    "later line without the value. Every CUDA call after that fails too, so catching the error and skipping the batch "
    "does not work there.",
    wrong='embed = nn.Embedding(len(vocab), 64)\nvocab["<pad>"] = len(vocab)',
    right='vocab["<pad>"] = len(vocab)\nembed = nn.Embedding(len(vocab), 64)',
)
DEVICE_SIDE_ASSERT = Rule(
    "portability/device-side-assert",
    Severity.ERROR,
    "A value trips an assert inside a CUDA kernel",
    "Binary cross-entropy and `bernoulli` assert that they get probabilities, and `multinomial` that its weights are "
    "finite, not negative and not all zero. CUDA names neither the line nor the value, and the process cannot use "
    "the GPU again. On real GPUs every device-side assert is reported under this rule.",
    wrong="F.binary_cross_entropy(logits, targets)",
    right="F.binary_cross_entropy_with_logits(logits, targets)",
)
NONDETERMINISTIC_KERNEL = Rule(
    "portability/nondeterministic-kernel",
    Severity.ERROR,
    "Deterministic mode refuses this CUDA kernel",
    "Some CUDA kernels add with atomics, in no set order, and raise under `torch.use_deterministic_algorithms(True)`. "
    "Most are backward kernels, so the error comes from `backward`, far from the layer. With `warn_only=True` they "
    "run, and there is no finding.",
    wrong="pool = nn.AdaptiveAvgPool2d(4)",
    right="pool = nn.AvgPool2d(8)  # For 32 x 32 inputs.",
)
RNN_BACKWARD_IN_EVAL = Rule(
    "portability/rnn-backward-in-eval",
    Severity.ERROR,
    "cuDNN cannot differentiate an RNN that ran in eval mode",
    "In eval mode cuDNN keeps none of what its backward pass needs. This strikes when `train()` is forgotten after "
    "validation, and when gradients pass through a frozen RNN, as for saliency maps or a generator's loss.",
    wrong="model.eval()\nvalidate(model)\ntrain_one_epoch(model)",
    right="model.eval()\nvalidate(model)\nmodel.train()\ntrain_one_epoch(model)",
)
RNN_DOUBLE_BACKWARD = Rule(
    "portability/rnn-double-backward",
    Severity.ERROR,
    "cuDNN's RNNs have no second derivative",
    "Gradient penalties and meta-learning differentiate a gradient. torch's own RNN kernels allow that, and cuDNN's "
    "do not. It is enough to switch cuDNN off for the forward pass.",
    wrong="scores = critic(mixed)",
    right="with torch.backends.cudnn.flags(enabled=False):\n    scores = critic(mixed)",
)
RNN_STRIDED_STATE = Rule(
    "portability/rnn-strided-state",
    Severity.ERROR,
    "cuDNN needs an RNN's initial state to be contiguous",
    "A state that was expanded over the batch, sliced or transposed is a view with gaps. The CPU takes it, and cuDNN "
    "does not.",
    wrong="output, _ = gru(x, h0.expand(-1, batch, -1))",
    right="output, _ = gru(x, h0.expand(-1, batch, -1).contiguous())",
)
NO_ATTENTION_BACKEND = Rule(
    "portability/no-attention-backend",
    Severity.ERROR,
    "No attention backend that is switched on can take this call",
    "With the math backend off, CUDA has only its fused attention kernels. All need four dimensions. Flash attention "
    "also needs half precision, no mask, and heads of at most 256 features.",
    wrong="with sdpa_kernel(SDPBackend.FLASH_ATTENTION):",
    right="with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):",
)
REFUSED_BY_NCCL = Rule(
    "portability/refused-by-nccl",
    Severity.ERROR,
    "NCCL refuses a collective that gloo takes",
    "NCCL needs dense, contiguous tensors. It has no int16, no bitwise reductions, and no `recv` without a source.",
    wrong="dist.all_gather(parts, features.T)",
    right="dist.all_gather(parts, features.T.contiguous())",
)
KNOWN_KERNEL_DEFECT = Rule(
    "portability/known-kernel-defect",
    Severity.WARNING,
    "This call is exposed to a known defect in a CUDA kernel",
    "A few CUDA kernels are known to give wrong results, with no error, for certain inputs. The call meets the "
    "condition of one that the installed torch still has. That is all that torchsan has seen: whether the defect "
    "strikes can depend on the GPU and on timing. The finding links to the upstream report.",
    wrong="loss = F.multilabel_margin_loss(scores, labels)",
    right="loss = F.multilabel_margin_loss(scores.cpu(), labels.cpu())",
)
LIBRARY_STOOD_IN = Rule(
    "portability/library-stood-in",
    Severity.NOTE,
    "A GPU-only library runs through a stand-in",
    "On virtual GPUs, flash-attn's main functions are computed by `scaled_dot_product_attention`, whether or not the "
    "package is installed. The values agree up to rounding. Nothing is learnt about the library's own kernels.",
    wrong="torchsan run --gpus 1 train.py  # Says nothing about flash-attn's kernels.",
    right="torchsan run train.py  # On a machine with a GPU.",
)
COMPILE_SKIPPED = Rule(
    "portability/compile-skipped",
    Severity.NOTE,
    "`torch.compile` runs eagerly on virtual GPUs",
    "Compiled CUDA code needs a real GPU. The script runs uncompiled and is checked as usual, so graph breaks and "
    "compiler errors do not show. With `--gpus 0` it compiles for the CPU.",
    wrong="torchsan run --gpus 1 train.py  # Says nothing about the compiler.",
    right="torchsan run --gpus 0 train.py --device cpu",
)

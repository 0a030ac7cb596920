"""Two runs of one program disagree."""

from torchsan.findings.rule import Rule, Severity

WRONG_RESULT = Rule(
    "divergence/wrong-result",
    Severity.WARNING,
    "An op's result is wrong on one side",
    "The op was evaluated again on the same inputs, in float64 on the CPU. One side's result lies further from that "
    "than its dtype, the length of its sums and its conditioning explain, and the other side's does not. The fault "
    "is in the kernel, not in the script. The finding's capsule repeats the call without the script. It holds "
    "made-up values wherever those repeat the fault. Where they do not, it holds real values of your data or weights: "
    "the finding and `own_values` in its capsule.json then name them, so look before you send it.",
    wrong="loss = F.multilabel_margin_loss(scores, targets)",
    right="loss = F.multilabel_margin_loss(scores.cpu(), targets.cpu())",
)
DIFFERENT_RESULT = Rule(
    "divergence/different-result",
    Severity.WARNING,
    "An op gives different results for identical inputs",
    "Both sides gave the op the same inputs, bit for bit, and got results that differ by more than rounding. "
    "Float64 cannot settle it: the op is random or works on integers, or its float64 kernels differ too.",
    wrong="torchsan diff --b python=other/bin/python train.py  # Two sides cannot outvote each other.",
    right="torchsan diff --a python=third/bin/python --b python=other/bin/python train.py",
)
DIFFERENT_PROGRAM = Rule(
    "divergence/different-program",
    Severity.WARNING,
    "The two sides do not compute the same thing",
    "Every op is right for its inputs, but the sides start from different weights, see different data, get "
    "different outputs, losses, gradients or updates from the same weights and data, run different numbers of steps, "
    "or do not stay finite alike. The script or a library branches on something that the settings change, one side's "
    "format is too narrow for its values, or code that torch's dispatcher does not see computes something else.",
    wrong="batch_size = 32 * torch.get_num_threads()",
    right="batch_size = 32",
)
NONDETERMINISTIC = Rule(
    "divergence/nondeterministic",
    Severity.WARNING,
    "The program differs from itself",
    "Two runs under the same settings part ways, so comparing their losses says nothing about the settings. Usual "
    "causes are an unseeded `random` or NumPy generator, a seed from the clock, the order of a set or a directory, "
    "a race between threads, and a file that the first run left for the second.",
    wrong="rng = np.random.default_rng()",
    right="rng = np.random.default_rng(0)",
)
UNSEEDED = Rule(
    "divergence/unseeded",
    Severity.NOTE,
    "The script draws from torch's generator without seeding it",
    "`diff` and `record` start every side from one seed, so their verdict stands. Plain runs start from different "
    "seeds, and differ from each other for that reason alone.",
    wrong="model = Net()",
    right="torch.manual_seed(0)\nmodel = Net()",
)

"""What nn.DataParallel's scatter, replicas or gather do to the program."""

from torchsan.findings.rule import Rule, Severity

WRONG_DIMENSION = Rule(
    "dataparallel/wrong-dimension",
    Severity.WARNING,
    "DataParallel splits a tensor along a dimension that is not the batch",
    "Every tensor argument is cut along `dim`, 0 by default, whatever that dimension means: the features of an "
    "unbatched sample, the time steps of a sequence, the layers of a hidden state, the rows of a shared mask. "
    "One GPU gets the tensor whole, which hides the fault. A split along time raises nothing, and is seen only at "
    "torch's own recurrent and attention layers. If their input has the shape of such a split, a rehearsal compares "
    "with the unsplit call, on a copy of the module; what `forward` does to files or closures is then repeated. "
    "Outside a rehearsal, and for a module with forward pre-hooks or one that cannot run unsplit, the shape alone "
    "decides, and a chunk with as many steps as samples is not reported.",
    wrong="action = model(state)  # state: [288]",
    right="action = model(state.unsqueeze(0))  # state: [1, 288]",
)
FIXED_BATCH_SIZE = Rule(
    "dataparallel/fixed-batch-size",
    Severity.ERROR,
    "The module takes the batch size from a setting",
    "A replica gets only its share of the batch, so a `view` or an initial state that is sized for the whole batch "
    "does not fit. The marked line is the first to pass torch a number equal to the batch size, which can be chance.",
    wrong="hidden = x.new_zeros(1, self.batch_size, 64)",
    right="hidden = x.new_zeros(1, x.size(0), 64)",
)
UNSPLIT_ARGUMENT = Rule(
    "dataparallel/unsplit-argument",
    Severity.WARNING,
    "An argument with one entry per sample is not split with the batch",
    "Only tensors are split, also inside tuples, lists and dicts. A list of numbers or strings, a NumPy array "
    "and any other object reach every replica whole, beside that replica's share of the batch. An argument "
    "counts as having one entry per sample if it is as long as the batch.",
    wrong="model(frames, [9, 7, 4, 2])",
    right="model(frames, torch.tensor([9, 7, 4, 2]))",
)
SPARE_REPLICA = Rule(
    "dataparallel/spare-replica",
    Severity.ERROR,
    "A replica is called without its inputs",
    "A short batch makes fewer chunks than there are GPUs. Keyword arguments with no tensor among them still "
    "go to every GPU, so DataParallel starts a replica for which no chunk is left.",
    wrong="model(x, temperature=2.0)",
    right="model(x, 2.0)",
)
LOST_STATE = Rule(
    "dataparallel/lost-state",
    Severity.WARNING,
    "State that a replica assigns is lost",
    "Each call works on shallow copies of the module, and throws them away. An attribute or buffer that "
    "`forward` assigns never reaches the module itself. Only in-place updates on the first GPU last. Scratch "
    "values and caches that the next call rebuilds are not reported. An attribute counts as state if it is a saved "
    "buffer, if the script reads it from the module, or if the function that assigns it has read it first. That last "
    "test follows the function's source, and misses a read in another function.",
    wrong="self.average = 0.9 * self.average + 0.1 * x.mean(0)",
    right="self.average.lerp_(x.detach().mean(0), 0.1)  # A buffer, updated in place.",
)
PINNED_TO_ONE_GPU = Rule(
    "dataparallel/pinned-to-one-gpu",
    Severity.ERROR,
    "A replica uses a tensor that stays on another GPU",
    "Replicas get their own copies of parameters, buffers and submodules. A plain attribute, a global, a layer "
    "in a list and anything sent to a fixed device stay on one GPU for all replicas.",
    wrong="mask = torch.ones(n, n).to(self.device)",
    right="mask = torch.ones(n, n, device=x.device)",
)
BOUND_TO_ORIGINAL = Rule(
    "dataparallel/bound-to-original",
    Severity.ERROR,
    "A replica calls a method that is bound to the original module",
    "A bound method, lambda or partial that is stored on a module keeps pointing at that module. Replicas that "
    "call it compute with the first GPU's weights.",
    wrong="self.step = self.fast_step",
    right="def step(self, x):\n    return self.fast_step(x)",
)
NO_PARAMETERS = Rule(
    "dataparallel/no-parameters-in-replica",
    Severity.ERROR,
    "A replica asks for its `parameters()`, and has none",
    "A replica's weights are plain attributes, so `parameters()` is empty and `next()` of it raises StopIteration.",
    wrong="device = next(self.parameters()).device",
    right="device = x.device",
)
UNGATHERABLE_OUTPUT = Rule(
    "dataparallel/ungatherable-output",
    Severity.ERROR,
    "The replicas' outputs cannot be joined into what one GPU returns",
    "Outputs are concatenated along `dim`. Each must be a GPU tensor or None, in tuples, lists or dicts, with "
    "the batch in that dimension and every other size equal across the replicas.",
    wrong="pad_packed_sequence(packed, batch_first=True)",
    right="pad_packed_sequence(packed, batch_first=True, total_length=x.size(1))",
)
BATCHNORM_SINGLE_SAMPLE = Rule(
    "dataparallel/batchnorm-single-sample",
    Severity.ERROR,
    "BatchNorm in training mode gets one sample in a replica",
    "Each replica normalises its own share of the batch, and one value per channel has no variance. A short last "
    "batch can leave a replica with one sample. So does predicting for one sample without `eval()`.",
    wrong="DataLoader(data, batch_size=8)",
    right="DataLoader(data, batch_size=8, drop_last=True)",
)
VECTOR_LOSS = Rule(
    "dataparallel/vector-loss",
    Severity.ERROR,
    "A loss computed in the replicas comes back as a vector",
    "Each replica returns its own scalar, and DataParallel stacks them. `backward()` and `item()` need one number.",
    wrong="loss = model(x, labels)",
    right="loss = model(x, labels).mean()",
)
CHECKPOINT_KEYS = Rule(
    "dataparallel/checkpoint-keys",
    Severity.WARNING,
    "A checkpoint's keys differ from the model's by `module.`",
    "DataParallel and DistributedDataParallel keep the model in their attribute `module`, which prefixes every "
    "key of their `state_dict`. With `strict=False` the mismatch is silent, and nothing is loaded.",
    wrong="torch.save(parallel.state_dict(), path)",
    right="torch.save(parallel.module.state_dict(), path)",
)
WRAPPED_ATTRIBUTE = Rule(
    "dataparallel/wrapped-attribute",
    Severity.ERROR,
    "An attribute of the model is looked up on its wrapper",
    "The wrapper passes calls on to the model, but not attributes or other methods. Scripts that wrap only when "
    "they see several GPUs meet this first on the cluster.",
    wrong="parallel.encode(x)",
    right="parallel.module.encode(x)",
)
MODULE_OFF_FIRST_GPU = Rule(
    "dataparallel/module-off-first-gpu",
    Severity.ERROR,
    "The module is not on the first of `device_ids`",
    "DataParallel copies the module from `device_ids[0]` in every call, and with several GPUs does not move it there.",
    wrong="nn.DataParallel(model, device_ids=[2, 3]).cuda()",
    right="nn.DataParallel(model, device_ids=[2, 3]).cuda(2)",
)
WRAPPED_TWICE = Rule(
    "dataparallel/wrapped-twice",
    Severity.ERROR,
    "A module is inside two DataParallel wrappers",
    "The inner wrapper runs in every replica, and expects its module on the first GPU. It happens when training and "
    "evaluation each wrap the same attribute, or when a model with a wrapped part is wrapped as a whole.",
    wrong="def evaluate(self):\n    self.model = nn.DataParallel(self.model)",
    right="def __init__(self, net):\n    self.model = nn.DataParallel(net)",
)

"""A tensor, generator or process on the wrong device."""

from torchsan.findings.rule import Rule, Severity

MIXED_OPERANDS = Rule(
    "device/mixed-operands",
    Severity.ERROR,
    "An operation gets tensors from two devices",
    "CUDA never moves an operand for you. A factory with no `device=`, a batch from a DataLoader and a tensor "
    "from NumPy are all on the CPU, and so is whatever is computed from them. The exceptions are 0-dim CPU "
    "tensors in elementwise arithmetic, CPU indices into a GPU tensor, and copies.",
    wrong="noisy = x + torch.randn(x.shape)",
    right="noisy = x + torch.randn(x.shape, device=x.device)",
)
OUTPUT_LEFT_GPU = Rule(
    "device/output-left-gpu",
    Severity.WARNING,
    "A module computes on a GPU, and its result ends up on the CPU by accident",
    "Assigning to a slice copies between devices without an error, and the target stays where it is. A result "
    "assembled in a tensor that was created with no device is therefore on the CPU. An explicit `.cpu()` or "
    '`device="cpu"`, pinned memory, and a buffer that takes no part in training are taken as deliberate.',
    wrong="z = torch.zeros(x.size())\nz[:, ::2] = self.net(x)",
    right="z = torch.zeros_like(x)\nz[:, ::2] = self.net(x)",
)
UNMOVED_ATTRIBUTE = Rule(
    "device/unmoved-attribute",
    Severity.ERROR,
    "A tensor kept as a plain attribute stays behind when its module moves",
    "`Module.to` and `Module.cuda` move parameters and buffers, and nothing else. A buffer with "
    "`persistent=False` moves with the module and stays out of its `state_dict`.",
    wrong="self.table = torch.arange(64)",
    right='self.register_buffer("table", torch.arange(64), persistent=False)',
)
UNREGISTERED_MODULE = Rule(
    "device/unregistered-module",
    Severity.ERROR,
    "Layers or parameters kept in a Python container stay behind when their module moves",
    "A module does not look inside a plain list, tuple or dict. What they hold is not moved, and is missing from "
    "`parameters()` and `state_dict()` too, so even on a CPU it is neither trained nor saved.",
    wrong="self.layers = [nn.Linear(8, 8) for _ in range(3)]",
    right="self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))",
)
UNMOVED_MODULE = Rule(
    "device/unmoved-module",
    Severity.ERROR,
    "A module is on the CPU, and its input is on a GPU",
    "A module starts on the CPU, and `.to()` moves only what it holds at that moment. A second model, a loss "
    "with class weights, a layer that is replaced later and a layer built inside `forward` each need moving.",
    wrong="model.cuda()\nmodel.head = nn.Linear(512, 10)",
    right="model.head = nn.Linear(512, 10)\nmodel.cuda()",
)
DROPPED_MOVE = Rule(
    "device/dropped-move",
    Severity.ERROR,
    "The result of `.to()` or `.cuda()` is thrown away",
    "A module moves in place, but a tensor does not: `.to()` returns a copy and leaves the tensor where it was. The "
    "result counts as thrown away if no operator used it, or if the statement is a bare chain of method calls with no "
    "`backward` and no in-place method, which is known by its trailing underscore.",
    wrong="labels.to(device)",
    right="labels = labels.to(device)",
)
NON_LEAF_PARAMETER = Rule(
    "device/non-leaf-parameter",
    Severity.WARNING,
    "A trainable tensor is moved after it is created, and the copy cannot be trained",
    "Moving a tensor that requires a gradient is a differentiable copy. The gradient flows through the copy to "
    "the CPU original, so the copy has no `.grad`, is no parameter of its module, and is refused by optimizers. "
    "On a CPU the move does nothing, which hides the fault.",
    wrong="self.scale = nn.Parameter(torch.ones(1)).to(device)",
    right="self.scale = nn.Parameter(torch.ones(1, device=device))",
)
OPTIMIZER_STATE = Rule(
    "device/optimizer-state",
    Severity.ERROR,
    "An optimizer's state is on another device than its parameters",
    "State is placed beside each parameter when it is created or loaded. Moving the model afterwards moves the "
    "parameters alone. Adagrad creates its state in its constructor, the others in their first step.",
    wrong='optimizer.load_state_dict(saved["optimizer"])\nmodel.cuda()',
    right='model.cuda()\noptimizer.load_state_dict(saved["optimizer"])',
)
NUMPY_OF_GPU_TENSOR = Rule(
    "device/numpy-of-gpu-tensor",
    Severity.ERROR,
    "A GPU tensor is handed to NumPy",
    "NumPy reads host memory only. Libraries such as scikit-learn and matplotlib convert their arguments, and "
    "NumPy converts each tensor in a list, so no `.numpy()` need be in sight.",
    wrong="accuracy_score(labels, guesses)",
    right="accuracy_score(labels.cpu(), guesses.cpu())",
)
MUST_BE_ON_CPU = Rule(
    "device/must-be-on-cpu",
    Severity.ERROR,
    "An argument that must be on the CPU is on a GPU",
    "The host reads some tensors itself: the lengths of a packed sequence, the split points of `tensor_split` "
    "and a generator's state. Only CPU tensors can be pinned. Moving a whole batch, or loading a whole checkpoint "
    "with `map_location`, moves these too.",
    wrong="pack_padded_sequence(x, lengths)",
    right="pack_padded_sequence(x, lengths.cpu())",
)
WRONG_GENERATOR = Rule(
    "device/wrong-generator",
    Severity.ERROR,
    "A generator is for another type of device than the numbers that it draws",
    "A CPU generator draws only CPU tensors, and a CUDA generator only CUDA tensors. A DataLoader shuffles on "
    "the default device, so `torch.set_default_device` also changes which generator it needs.",
    wrong='torch.randn(8, device="cuda", generator=torch.Generator())',
    right='torch.randn(8, device="cuda", generator=torch.Generator("cuda"))',
)
INVALID_ORDINAL = Rule(
    "device/invalid-ordinal",
    Severity.ERROR,
    "The script uses a GPU that does not exist",
    "GPUs are numbered from 0 among those that `CUDA_VISIBLE_DEVICES` leaves visible, whatever their numbers in "
    "the machine. A checkpoint remembers the GPU that each tensor was saved from.",
    wrong='os.environ["CUDA_VISIBLE_DEVICES"] = "1"\nmodel.to("cuda:1")',
    right='os.environ["CUDA_VISIBLE_DEVICES"] = "1"\nmodel.to("cuda:0")',
)
CUDA_IN_FORKED_PROCESS = Rule(
    "device/cuda-in-forked-process",
    Severity.ERROR,
    "A forked process uses CUDA after its parent did",
    "CUDA does not survive `fork`, which is how DataLoader workers start on Linux before Python 3.14. A worker "
    "can neither move a tensor to a GPU nor compute with one that is already there.",
    wrong="def __getitem__(self, index):\n    return self.images[index].cuda()",
    right="def __getitem__(self, index):\n    return self.images[index]  # Move the batch in the training loop.",
)
GRADIENT_ON_WRONG_DEVICE = Rule(
    "device/gradient-on-wrong-device",
    Severity.ERROR,
    "A gradient is on another device than its tensor",
    "A gradient that is assigned to `.grad`, passed to `backward` or returned from a custom Function must be "
    "on the device of the tensor that it belongs to. Only a 0-dim one is moved for you.",
    wrong="output.backward(torch.ones(output.shape))",
    right="output.backward(torch.ones_like(output))",
)
CPU_TENSOR_IN_NCCL = Rule(
    "device/cpu-tensor-in-nccl",
    Severity.ERROR,
    "A CPU tensor is given to an NCCL collective",
    'NCCL carries GPU tensors only. A group with the backend `"cpu:gloo,cuda:nccl"` takes both kinds.',
    wrong="dist.all_reduce(torch.tensor(count))",
    right="dist.all_reduce(torch.tensor(count, device=device))",
)
RANKS_SHARE_GPU = Rule(
    "device/ranks-share-gpu",
    Severity.ERROR,
    "Two ranks of an NCCL group use one GPU",
    'In every process `"cuda"` means GPU 0 until `torch.cuda.set_device` says otherwise. NCCL needs a GPU of '
    "its own for each rank.",
    wrong='model.to("cuda")',
    right='torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))\nmodel.to("cuda")',
)
LOADED_ONTO_OTHER_GPU = Rule(
    "device/loaded-onto-other-gpu",
    Severity.WARNING,
    "A rank loads tensors onto another rank's GPU",
    "A saved or pickled tensor remembers its GPU. When every rank loads rank 0's checkpoint, or receives its "
    "tensors inside an object, each takes a CUDA context and a copy on GPU 0, which then runs out of memory first.",
    wrong="torch.load(path)",
    right='torch.load(path, map_location="cpu")',
)
DDP_DEVICE_IDS = Rule(
    "device/ddp-device-ids",
    Severity.ERROR,
    "DDP's `device_ids` do not match the module",
    "DDP moves the inputs to `device_ids[0]`, and leaves the module where it is.",
    wrong="DistributedDataParallel(model, device_ids=[local_rank])",
    right="DistributedDataParallel(model.to(local_rank), device_ids=[local_rank])",
)
OUT_OF_MEMORY = Rule(
    "device/out-of-memory",
    Severity.ERROR,
    "The live tensors do not fit on the GPU",
    "A virtual GPU raises CUDA's out-of-memory error once its live tensors exceed the size of its `--gpu-model`, or "
    "`--gpu-memory`. The finding marks the lines that allocated most of what is held. Under `--full-size` the run goes "
    "on to its peak, an allowance for the CUDA context and NCCL is added, and the finding says what would fit.",
    wrong="history.append(output)",
    right="history.append(output.detach().cpu())",
)
TIGHT_MEMORY = Rule(
    "device/tight-memory",
    Severity.WARNING,
    "The live tensors fit on the GPU, and the allocator's cache does not",
    "Under `--full-size`, the memory that CUDA's caching allocator would reserve exceeds the GPU. The allocator then "
    "frees its cache and tries again, which is slow, and fails if the free memory lies in pieces between live tensors.",
    wrong="# In the job's environment, nothing is set.",
    right='os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"',
)

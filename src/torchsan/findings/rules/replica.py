"""Ranks that run on, but train wrongly."""

from torchsan.findings.rule import Rule, Severity

WEIGHTS_DIFFER = Rule(
    "replica/weights-differ",
    Severity.WARNING,
    "A parameter that should be equal on all ranks differs",
    "DDP copies the weights once, when it wraps the model, and afterwards shares only gradients. What one rank "
    "then loads, re-initialises or edits in its own way stays different for good.",
    wrong="model = DistributedDataParallel(net)\nif rank == 0:\n    net.load_state_dict(state)",
    right="if rank == 0:\n    net.load_state_dict(state)\nmodel = DistributedDataParallel(net)",
)
GRADIENTS_NOT_SYNCHRONISED = Rule(
    "replica/gradients-not-synchronised",
    Severity.WARNING,
    "Each rank steps on its own gradients",
    "DDP averages gradients only for a forward pass through the wrapper, outside `no_sync()`. A call of "
    "`model.module` or one of its methods goes past it, and so does an edit to a gradient after `backward`.",
    wrong="loss = model.module.loss(x)",
    right="loss = model(x)",
)
PARAMETER_UNKNOWN_TO_DDP = Rule(
    "replica/parameter-unknown-to-ddp",
    Severity.WARNING,
    "A parameter is trained that DDP does not synchronise",
    "DDP takes the parameters that require a gradient at the moment of wrapping. One that is added or unfrozen "
    "later, or that lives outside the wrapped module, is trained by each rank alone. So is one that is moved to "
    "another device or cast after the wrapping, even if it comes back, since that drops DDP's hook.",
    wrong="model = DistributedDataParallel(net)\nnet.backbone.requires_grad_(True)",
    right="net.backbone.requires_grad_(True)\nmodel = DistributedDataParallel(net)",
)
LEARNING_RATES_DIFFER = Rule(
    "replica/learning-rates-differ",
    Severity.WARNING,
    "The learning rate differs between ranks",
    "Each rank has its own optimizer. A scheduler that runs on one rank only, or on each rank's own metric, "
    "makes the same gradients move the weights by different amounts.",
    wrong="scheduler.step(loss)",
    right="dist.all_reduce(loss, dist.ReduceOp.AVG)\nscheduler.step(loss)",
)
STEPS_DIFFER = Rule(
    "replica/steps-differ",
    Severity.WARNING,
    "Some ranks take an optimizer step that others skip",
    "Nothing hangs, because the step has no collective in it, but the weights differ from then on.",
    wrong="if loss < limit:\n    optimizer.step()",
    right="dist.all_reduce(loss, dist.ReduceOp.MAX)\nif loss < limit:\n    optimizer.step()",
)
SAME_SAMPLES = Rule(
    "replica/same-samples",
    Severity.WARNING,
    "Every rank trains on the same batches",
    "DDP does not divide the data. With the same samples everywhere, the average is one rank's gradient, and "
    "the other GPUs add nothing.",
    wrong="DataLoader(data, shuffle=True)",
    right="DataLoader(data, sampler=DistributedSampler(data))",
)
SAME_SHUFFLE = Rule(
    "replica/same-shuffle",
    Severity.WARNING,
    "Every epoch has the same shuffle",
    "DistributedSampler shuffles by its seed and its epoch, and the epoch stays 0 until it is set.",
    wrong="for epoch in range(epochs):\n    train(loader)",
    right="for epoch in range(epochs):\n    sampler.set_epoch(epoch)\n    train(loader)",
)
STALE_OPTIMIZER = Rule(
    "replica/stale-optimizer",
    Severity.WARNING,
    "The optimizer does not hold the parameters being trained",
    "Copying or rebuilding a model gives it new parameters, and FSDP replaces them with sharded ones. An optimizer "
    "that was built earlier keeps the old tensors, which get no gradient, so its step changes nothing.",
    wrong="optimizer = AdamW(model.parameters())\nfully_shard(model)",
    right="fully_shard(model)\noptimizer = AdamW(model.parameters())",
)
FROZEN_WEIGHTS_DIFFER = Rule(
    "replica/frozen-weights-differ",
    Severity.WARNING,
    "A module that is not trained differs between ranks",
    "Only DDP's constructor copies weights from rank 0. A teacher, a target network or a random projection outside "
    "it keeps each rank's own draw, so the ranks give one input different targets. It is reported if most of the "
    "module's untrained weights differ. Buffers that change as it runs, such as a queue, are each rank's own.",
    wrong="torch.manual_seed(rank)\nteacher = Teacher()",
    right="teacher = Teacher()\nfor tensor in teacher.state_dict().values():\n    dist.broadcast(tensor, 0)",
)
SHARDS_SCALED_DIFFERENTLY = Rule(
    "replica/shards-scaled-differently",
    Severity.WARNING,
    "The shards of one gradient are scaled by different factors",
    "Under FSDP a rank holds only its shard of each gradient. A norm or a count that it works out alone differs "
    "from the other ranks', so scaling by it turns the gradient, and a clipped one stays longer than the limit.",
    wrong="nn.utils.clip_grad_norm_(fsdp_model.parameters(), 1.0)",
    right="fsdp_model.clip_grad_norm_(1.0)",
)
SPLIT_DIFFERS = Rule(
    "replica/split-differs",
    Severity.WARNING,
    "Each rank splits the data in its own way",
    "A distributed sampler divides one dataset, which must be the same on all ranks. If each draws its own "
    "`Subset`, ranks train on each other's validation samples, and the score is too good.",
    wrong="train, held_out = random_split(data, [0.9, 0.1])",
    right="train, held_out = random_split(data, [0.9, 0.1], torch.Generator().manual_seed(0))",
)
WRAPPED_TWICE = Rule(
    "replica/wrapped-twice",
    Severity.WARNING,
    "A module is inside two DDP wrappers",
    "Both wrappers keep a copy of the gradients and all-reduce it. `no_sync()` stops only the outer one, `.module` "
    "is no longer the model, and a checkpoint's keys get a second prefix.",
    wrong="model = DistributedDataParallel(model)  # Wrapped before.",
    right="model = DistributedDataParallel(model.module)",
)

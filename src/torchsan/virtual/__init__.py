"""Virtual GPUs: plain CPU tensors whose origin says that they are elsewhere. Read `kernels`, then `mixing`."""

from torchsan.compat.dispatcher import Registrations
from torchsan.compat.self_test import run_self_test
from torchsan.probe import rnn_modes
from torchsan.probe.patches import Patches
from torchsan.virtual import (
    attention,
    autocast,
    comm,
    composites,
    cores,
    cuda_api,
    custom_ops,
    devices,
    edits,
    extensions,
    factories,
    generators,
    gradients,
    interop,
    kernels,
    legacy_types,
    libraries,
    memory,
    memory_api,
    nccl,
    optimizers,
    storages,
    streams,
    sync_batch_norm,
    tensors,
    threads,
    transfers,
    unsupported,
    wide_products,
)


def install(patches: Patches, count: int, machine_name: str, memory_limit: int | None = None) -> None:
    run_self_test()
    registrations = Registrations()
    patches.on_undo(registrations.close)
    registrations.pass_through_by_default()
    devices.install(patches, count, machine_name)
    memory.install(patches, memory_limit)
    for operators in kernels, composites, autocast, extensions, nccl, sync_batch_norm, wide_products:
        operators.install(patches, registrations)
    for part in (
        cuda_api,
        memory_api,
        attention,
        custom_ops,
        libraries,
        streams,
        generators,
        tensors,
        transfers,
        factories,
        legacy_types,
        storages,
        gradients,
        edits,
        optimizers,
        comm,
        cores,
        interop,
        unsupported,
        rnn_modes,
        threads,
    ):
        part.install(patches)

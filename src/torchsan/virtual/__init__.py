"""Virtual GPUs: plain CPU tensors whose origin says that they are elsewhere. Read `kernels`, then `mixing`."""

from torchsan.compat.dispatcher import Registrations
from torchsan.compat.self_test import run_self_test
from torchsan.probe.cuda import rnn_modes
from torchsan.probe.patches import Patches
from torchsan.virtual import unsupported
from torchsan.virtual.api import (
    comm,
    cuda_api,
    edits,
    factories,
    gradients,
    interop,
    legacy_types,
    memory_api,
    storages,
    tensors,
    transfers,
)
from torchsan.virtual.libraries import finder
from torchsan.virtual.machine import cpu_threads, devices, generators, memory, streams, threads
from torchsan.virtual.nccl import collectives
from torchsan.virtual.ops import (
    attention,
    autocast,
    composites,
    custom_ops,
    extensions,
    kernels,
    optimizers,
    out_dtype,
    sync_batch_norm,
)


def install(patches: Patches, count: int, machine_name: str, memory_limit: int | None = None) -> None:
    run_self_test()
    registrations = Registrations()
    patches.on_undo(registrations.close)
    registrations.pass_through_by_default()
    devices.install(patches, devices.Machine(machine_name, count))
    memory.install(patches, memory_limit)
    for operators in kernels, composites, autocast, extensions, collectives, sync_batch_norm, out_dtype:
        operators.install(patches, registrations)
    for part in (
        cuda_api,
        memory_api,
        attention,
        custom_ops,
        finder,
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
        cpu_threads,
        interop,
        unsupported,
        rnn_modes,
        threads,
    ):
        part.install(patches)

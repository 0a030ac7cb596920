"""The kind of GPU that is emulated."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class GpuModel:
    """What sets one kind of GPU apart, in the names of `torch.cuda.get_device_properties`. The default is an A100."""

    name: str = "NVIDIA A100-SXM4-40GB (virtual)"
    total_memory: int = 40 << 30
    major: int = 8
    minor: int = 0
    multi_processor_count: int = 108
    L2_cache_size: int = 40 << 20
    clock_rate: int = 1_410_000
    memory_clock_rate: int = 1_215_000
    memory_bus_width: int = 5120
    max_threads_per_multi_processor: int = 2048
    shared_memory_per_block_optin: int = 163 << 10
    shared_memory_per_multiprocessor: int = 164 << 10
    attention_backends: tuple[str, ...] = field(default=("flash", "mem_efficient", "cudnn"), repr=False)
    """The fused backends that it has, in the order in which torch tries them."""
    stands_for_any: bool = field(default=True, repr=False)
    """The job may run on another kind of GPU, so the known defects of every kind count."""

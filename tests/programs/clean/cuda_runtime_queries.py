"""A benchmark script asks the runtime about its devices, memory, streams and events.

gpus: 2
"""

import torch

assert torch.cuda.is_available() and torch.cuda.device_count() == 2
torch.cuda.init()
assert torch.cuda.is_initialized()
torch.backends.cudnn.benchmark = True
torch.set_float32_matmul_precision("high")
for index in range(2):
    props = torch.cuda.get_device_properties(index)
    assert props.name == torch.cuda.get_device_name(index)
    assert (props.major, props.minor) == torch.cuda.get_device_capability(index)
    free, total = torch.cuda.mem_get_info(index)
    assert 0 < free <= total and props.multi_processor_count > 0

torch.cuda.reset_peak_memory_stats()
start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
a = torch.randn(64, 64, device="cuda")
start.record()
with torch.cuda.nvtx.range("square"):
    b = a @ a
end.record()
end.synchronize()
assert end.query() and start.elapsed_time(end) >= 0
assert torch.cuda.max_memory_allocated() >= torch.cuda.memory_allocated() >= 0
torch.cuda.memory_summary()
torch.cuda.empty_cache()

with torch.cuda.device(1):
    c = torch.ones(2, device="cuda")
    assert torch.cuda.current_stream().device == torch.device("cuda:1")
    assert b.cuda().get_device() == 1
assert c.device.index == 1 and torch.cuda.current_device() == 0
with torch.cuda.device_of(c):
    assert torch.cuda.current_device() == 1
side = torch.cuda.Stream(device=1)
with torch.cuda.stream(side):
    assert torch.cuda.current_stream(1) == side
side.synchronize()
assert torch.accelerator.current_accelerator().type == "cuda"
assert "device='cuda:1'" in repr(c)

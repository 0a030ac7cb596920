"""DeepSpeed's ZeRO stages, with torch's own optimizer. Each must train as one process does on the whole batch."""

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

deepspeed.init_distributed()
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
batches = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(1)).cuda()


def new_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)).cuda()
    return model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


plain, optimizer = new_model()
for batch in batches:
    optimizer.zero_grad()
    plain(batch).square().mean().backward()
    optimizer.step()

for stage in 1, 2, 3:
    model, optimizer = new_model()
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config = {"train_batch_size": 8, "bf16": {"enabled": True}, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for batch in batches:
        engine.backward(engine(batch.chunk(world)[rank].bfloat16()).float().square().mean())
        engine.step()
    engine.save_checkpoint(f"stage{stage}")
    with torch.no_grad():
        torch.testing.assert_close(engine(batches[0].bfloat16()).float(), plain(batches[0]), atol=0.03, rtol=0)
    print(f"<stage{stage} ran>")
dist.destroy_process_group()

"""A correct program for any number of ranks. Each word on its command line plants a fault, or picks a correct variant.

A line that ends in `# WORD` is the cause of that fault.
"""

import os
import sys
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

warnings.simplefilter("ignore", FutureWarning)
WORDS, BATCH, LAYERS = set(sys.argv[1:]), 12, 3
world = torch.cuda.device_count()
store = os.path.abspath(f"store-{os.getpid()}")
rank = next((rank for rank in range(1, world) if not os.fork()), 0)  # Far quicker than a launcher.
torch.cuda.set_device(rank)
dist.init_process_group("nccl", init_method=f"file://{store}", rank=rank, world_size=world)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(samples[rank::world])


class Centred(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.linear, self.number = nn.Linear(6, 6), number

    def forward(self, x):
        x = self.linear(x).tanh()
        mean = x.mean(0)
        if f"local-statistic-{self.number}" in WORDS:
            return x - mean  # local-statistic
        if f"detached-collective-{self.number}" in WORDS:
            with torch.no_grad():
                total = mean.clone()
                dist.all_reduce(total)  # detached-collective
            return x - (mean + total - mean.detach()) / world
        if f"wrong-factor-{self.number}" in WORDS:
            return x - all_reduce(mean)  # wrong-factor
        return x - all_reduce(mean) / world


def padded(rows):
    inputs, labels = zip(*rows, strict=True)
    pad = nn.utils.rnn.pad_sequence
    return pad(inputs, batch_first=True), pad(labels, batch_first=True, padding_value=-100)


def loss_of(logits, labels):
    if "token-mean" in WORDS:
        return F.cross_entropy(logits, labels)  # token-mean
    return F.cross_entropy(logits, labels, reduction="sum") * world / tokens


generator = torch.Generator().manual_seed(0)
lengths = torch.randint(1, 9, (96,), generator=generator).tolist()
samples = [(torch.randn(n, 6, generator=generator), torch.randint(6, (n,), generator=generator)) for n in lengths]
accumulation = BATCH // (3 * world) if "accumulate" in WORDS else 1
size = 3 if WORDS & {"accumulate", "per-gpu-batch"} else BATCH // world
sampling = {"dataset": Stream()} if "stream" in WORDS else {"dataset": samples, "sampler": DistributedSampler(samples)}
loader = iter(DataLoader(batch_size=size, collate_fn=padded, num_workers=int("stream" in WORDS), **sampling))

torch.manual_seed(1)
layers = [nn.Linear(6, 6), nn.Dropout(0.2)] if "accumulate" in WORDS else map(Centred, range(LAYERS))
model = nn.Sequential(*layers, nn.Linear(6, 6)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 * (world if "scaled-rate" in WORDS else 1))  # scaled-rate
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)  # fast-schedule
torch.cuda.manual_seed(rank)

for _ in range(8):
    batches = [next(loader) for _ in range(accumulation)]
    tokens = sum((labels != -100).sum() for _, labels in batches).cuda()
    dist.all_reduce(tokens)
    for inputs, labels in batches:
        inputs, labels = inputs.cuda(), labels.cuda()
        features = model(inputs[:, 0] + 0.1 * torch.randn_like(inputs[:, 0]))
        with torch.autocast("cuda", torch.bfloat16, enabled="autocast" in WORDS):
            logits = inputs @ model[-1].weight + features[:, None]
        loss = loss_of(logits.flatten(0, 1).float(), labels.flatten())
        if "divided-twice" in WORDS:
            loss = loss / world  # divided-twice
        loss.backward()
    if "early-clip" in WORDS:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # early-clip
    for weight in model.parameters():
        dist.all_reduce(weight.grad)  # summed
        if "summed" not in WORDS:
            weight.grad /= world
    nn.utils.clip_grad_norm_(model.parameters(), 0.1 if "clip" in WORDS else 100)
    optimizer.step()
    optimizer.zero_grad()
    for _ in range(world if "fast-schedule" in WORDS else 1):
        schedule.step()
dist.destroy_process_group()

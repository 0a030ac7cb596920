"""Rules for work on a stream, a copy or a collective that is used before it is known to have ended."""

from torchsan.findings.rule import Rule, Severity

UNAWAITED_COLLECTIVE = Rule(
    "race/unawaited-collective",
    Severity.WARNING,
    "A tensor is used while its asynchronous collective may still run",
    "With `async_op=True`, and for `isend` and `irecv`, the call only queues the work on a stream of its own. Until "
    "`wait()`, an output holds partial results, and an input must not change. No error is raised.",
    wrong="dist.all_reduce(flat, async_op=True)\nflat /= world_size",
    right="work = dist.all_reduce(flat, async_op=True)\nwork.wait()\nflat /= world_size",
)
UNFINISHED_COPY = Rule(
    "race/unfinished-copy",
    Severity.WARNING,
    "The host touches pinned memory while a non-blocking copy may still use it",
    "A non-blocking copy to or from pinned memory runs when its stream gets to it. Until the host has waited, as by "
    "`synchronize`, `item` or a blocking copy, a download holds stale values, and an upload sends later writes.",
    wrong='losses = losses.to("cpu", non_blocking=True)\nprint(losses.mean())',
    right='losses = losses.to("cpu")\nprint(losses.mean())',
)
UNORDERED_STREAMS = Rule(
    "race/unordered-streams",
    Severity.WARNING,
    "Two streams use the same memory, and neither waits for the other",
    "Only work on one stream runs in order. A side stream must wait for the work that made its inputs, and whoever "
    "uses its results, or changes its inputs, must wait for it.",
    wrong="with torch.cuda.stream(side):\n    x = batch.cuda(non_blocking=True)\nmodel(x)",
    right="with torch.cuda.stream(side):\n    x = batch.cuda(non_blocking=True)\n"
    "torch.cuda.current_stream().wait_stream(side)\nmodel(x)",
)
REUSED_MEMORY = Rule(
    "race/reused-memory",
    Severity.WARNING,
    "A tensor is freed, and its memory handed out again, while another stream may still use it",
    "The allocator knows only of the stream that allocated a tensor, and gives freed memory to that stream's next "
    "tensor at once. `record_stream` makes it wait for another stream too.",
    wrong="current.wait_stream(side)\nmodel(x)",
    right="current.wait_stream(side)\nx.record_stream(current)\nmodel(x)",
)

"""Ranks, calls and their places, in words."""

import os
from dataclasses import replace

from torchsan.findings import Label, ranges
from torchsan.runlog.ranks import Left
from torchsan.supervisor.ranks.model import RankCall, Stack

HIDDEN = {
    "gradients": "the {} that averages gradients in `backward`",
    "buffers": "DDP's {} of buffers in `forward`",
    "buckets": "DDP's {} of its gradient order in `forward`",
    "setup": "the {} in DDP's constructor",
    "batchnorm": "SyncBatchNorm's {}",
    "fsdp": "FSDP's {}",
    "callback": "a communication hook's {}",
    "join": "the {} by which Join stands in",
}


def named(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {ranges(ranks)}"


def marked(stack: Stack, text: str) -> Label | None:
    return replace(stack[-1], text=text) if stack else None


def describe(call: RankCall) -> str:
    record = call.record
    if isinstance(record, Left):
        return "an error" if record.has_failed else "its exit" if record.is_exit else "`destroy_process_group`"
    members = call.rank.groups[record.group].members
    if record.operation == "new_group":
        return f"`new_group` of {named(sorted(members))}"
    if record.role:
        return HIDDEN.get(record.role, "{}").format(record.operation)
    text = f"`{record.operation}({record.terms})`" + (f" for {record.key!r}" if record.key else "")
    if record.peer is not None:
        return f"{text} {'to' if record.operation == 'send' else 'from'} rank {record.peer[0]}"
    return text if members is call.rank.groups[0].members else f"{text} among {named(sorted(members))}"


def place(stack: Stack) -> str:
    return f"{os.path.basename(stack[-1].file)}:{stack[-1].line}" if stack else ""

"""The live tensors alone no longer fit on a GPU."""

from torchsan.checks.check import on
from torchsan.checks.labels import finding, label, labels
from torchsan.findings import Finding
from torchsan.findings.rules.device import OUT_OF_MEMORY
from torchsan.probe.events.faults import Holder, OutOfMemory
from torchsan.stored.sizes import in_units

MOST_LINES = 4
LEAST_SHARE = 0.02


@on(OutOfMemory)
def out_of_memory(fault: OutOfMemory) -> Finding:
    lines = _by_line(fault.holders)[:MOST_LINES]
    marked = labels(
        *(
            label(line.site, f"holds {in_units(line.size)}, in {_tensors(line.tensors)}", whole_statement=True)
            for line in lines
            if line.size >= LEAST_SHARE * fault.limit
        )
    )
    is_one_allocation = fault.wanted > fault.held or not marked
    return finding(
        OUT_OF_MEMORY,
        fault.scene,
        f"cuda:{fault.index} has {in_units(fault.limit)}, holds {in_units(fault.held)}, "
        f"and is asked for {in_units(fault.wanted)} more",
        cause=None if is_one_allocation else marked[0],
        trail=marked if is_one_allocation else marked[1:],
        symptom=f"needs {in_units(fault.wanted)}",
        notes=["only live tensors are counted, so a real GPU needs more: for its context, workspaces and cache"],
        fix="if a line holds more with each step, detach or drop what it keeps; "
        "else use a smaller batch, mixed precision, activation checkpointing or sharding",
        subject="memory",
    )


def _tensors(count: int) -> str:
    return f"{count} tensor{'s' * (count > 1)}"


def _by_line(holders: list[Holder]) -> list[Holder]:
    """Add up the holders of each line, largest first. A line keeps the site of its largest holder."""
    lines: dict[tuple[str, int], Holder] = {}
    for site, size, tensors in holders:
        if site is not None:
            known = lines.get((site.file, site.line), Holder(site, 0, 0))
            lines[site.file, site.line] = Holder(known.site, known.size + size, known.tensors + tensors)
    return sorted(lines.values(), key=lambda line: -line.size)

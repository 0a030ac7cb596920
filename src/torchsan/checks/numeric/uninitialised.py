"""Memory that was never written reaches training, or a value that the script reads."""

from torchsan.checks.check import on
from torchsan.checks.labels import label_at, labels
from torchsan.findings import Finding
from torchsan.findings.rules.numeric import UNINITIALISED
from torchsan.numeric.unwritten import UnwrittenUsed

MOST_NAMES = 4


@on(UnwrittenUsed)
def uninitialised(used: UnwrittenUsed) -> Finding:
    source = used.source
    name, *others = [f"`{name}`" for name in source.names] or [f"a {source.shape} tensor"]
    more = f" and {len(others) - MOST_NAMES} more" if len(others) > MOST_NAMES else ""
    first_use = source.first_use if source.first_use[:1] != used.stack[:1] else ()
    return Finding(
        UNINITIALISED,
        f"{name} is used, but {'not all of it was ever' if source.is_partial else 'was never'} written",
        label_at(source.stack, "leaves it with whatever that memory held"),
        "initialise it or load it before it is used, or create it with `torch.zeros`",
        symptom=label_at(used.stack, used.how),
        trail=labels(label_at(first_use, "computes with it")),
        notes=[f"also unwritten: {', '.join(others[:MOST_NAMES])}{more}"] if others else [],
    )

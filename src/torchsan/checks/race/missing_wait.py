"""Say which wait a race lacks, and write it."""

import ast

import torch.distributed as dist

from torchsan.checks import edits
from torchsan.checks.check import on
from torchsan.checks.labels import label, name_of
from torchsan.checks.race.tracker import Queue, RaceFound, Work
from torchsan.findings import Edit, Finding
from torchsan.findings.rules import race as rules
from torchsan.probe.code import source
from torchsan.probe.code.frames import Site
from torchsan.probe.code.scene import Scene

FIXES = {
    rules.UNAWAITED_COLLECTIVE: "keep the handle that the call returns, and call its `wait()` first",
    rules.UNFINISHED_COPY: "make the copy blocking, or record an event after it and call its `synchronize()` first",
    rules.UNORDERED_STREAMS: "call `wait_stream` or `wait_event` on the later stream, between the two",
    rules.REUSED_MEMORY: "let the later stream wait, or call the freed tensor's `record_stream` with the earlier one",
}


@on(RaceFound)
def missing_wait(race: RaceFound) -> Finding:
    earlier, later, entered = race.earlier.work, race.later.work, None
    if type(earlier.lane) is Queue:
        rule, patch = rules.UNAWAITED_COLLECTIVE, _wait_on_handle(earlier, later) or _turn_off(earlier, "async_op")
    elif later.lane is None:
        rule, patch = rules.UNFINISHED_COPY, _turn_off(earlier, "non_blocking")
    else:
        rule, patch = rules.REUSED_MEMORY if race.is_reuse else rules.UNORDERED_STREAMS, _wait_stream(earlier, later)
        entered = later.entered or earlier.entered
    first_by = "a non-blocking copy" if rule is rules.UNFINISHED_COPY else _actor(earlier)
    queued, doing = ("write", "writing") if race.earlier.is_write else ("read", "reading")
    does = "writes" if race.later.is_write else "reads"
    name = "a freed tensor's memory" if race.is_reuse else name_of(race.tensor, Scene.here())
    first = label(_site(earlier), f"only queues the {queued}{', and the tensor is then freed' * race.is_reuse}")
    second = label(
        _site(later), f"{does} {'a new tensor that may be there' if race.is_reuse else 'it'}, without waiting"
    )
    is_entering = entered and later.entered  # The line to change is the one on the side stream.
    return Finding(
        rule,
        f"{_actor(later)} {does} {name} while {first_by} may still be {doing} it",
        second if is_entering else first,
        FIXES[rule],
        symptom=first if is_entering else second,
        edits=patch,
        subject=entered and f"{'before' if is_entering else 'after'} {entered.file}:{entered.line}",
    )


def _actor(work: Work) -> str:
    if work.lane is None or type(work.lane) is Queue:
        return "a collective" if work.lane else "the host"
    return f"side stream {work.lane.number}" if work.lane.number else "the default stream"


def _site(work: Work) -> Site | None:
    """Return the line that made the work: for a side stream, in the function that entered it."""
    entering = (site for site in work.stack if work.entered and site.code is work.entered.code)
    return next(entering, work.stack[0] if work.stack else None)


def _turn_off(work: Work, keyword: str) -> list[Edit]:
    """Make the call blocking, unless the script keeps a handle that it would then not get."""
    if (site := _site(work)) is None or (call := source.call_at(site)) is None:
        return []
    flag = next((each.value for each in call.keywords if each.arg == keyword), None)
    if flag is None or (type(work.lane) is Queue and not isinstance(source.nodes_around(site)[1], ast.Expr)):
        return []
    return edits.replace(site, source.start_of(flag), source.end_of(flag), "False")


def _wait_on_handle(started: Work, used: Work) -> list[Edit]:
    start = _site(started)
    use = next((site for site in used.stack if start and site.code is start.code and site.line > start.line), None)
    match source.nodes_around(start)[:2] if start else ():
        case ast.Call() as call, ast.Assign(targets=[ast.Name() | ast.Attribute() as handle]) if use:
            name, statement = source.called_name(call), source.enclosing(use, ast.stmt)
            if statement and name and hasattr(dist, name) and name != "batch_isend_irecv":
                return edits.before_statement(use, statement, f"{ast.unparse(handle)}.wait()")
    return []


def _wait_stream(earlier: Work, later: Work) -> list[Edit]:
    """Add a `wait_stream` before the later work's `with` block, or after the earlier work's."""
    site = None if later.entered and earlier.entered else later.entered or earlier.entered
    block = site and source.enclosing(site, ast.stmt)
    for item in block.items if isinstance(block, ast.With) else ():
        match item.context_expr:
            case ast.Call(ast.Attribute(cuda, "stream"), [ast.Name() | ast.Attribute() as stream]) if site and block:
                side, current = ast.unparse(stream), f"{ast.unparse(cuda)}.current_stream()"
                if later.entered:
                    return edits.before_statement(site, block, f"{side}.wait_stream({current})")
                return edits.after_statement(site, block, f"{current}.wait_stream({side})")
    return []

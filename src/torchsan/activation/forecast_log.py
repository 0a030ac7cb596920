"""Log the memory forecast of a full-size rehearsal: each GPU's peak, what it consists of, and what would lower it."""

import functools
import itertools
import math
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchsan.checks.labels import label
from torchsan.compat.hollow import next_node_number, running_node
from torchsan.compat.internals import MODULE_CALL_CODE, STEP_WRAPPER_CODE, TensorBase, no_torch_function, number_of_node
from torchsan.findings.forecast import PARTS, GpuForecast, Holding
from torchsan.probe import bus, core
from torchsan.probe.code.frames import Site, caller, outward, site_of
from torchsan.probe.code.module_paths import paths_in
from torchsan.probe.distributed import rank
from torchsan.probe.events.gpu import Allocated, Released
from torchsan.probe.events.loop import Backward, BackwardEnded, LossCalled, ModelCall, Step
from torchsan.probe.events.program import Crash, Exit, MadeUpRead
from torchsan.probe.loop.optimizers import all_optimizers, parameters_of
from torchsan.probe.tensors.origins import storages_of
from torchsan.probe.values import tensors_in
from torchsan.runlog import Kind
from torchsan.virtual.machine.block_cache import round_up
from torchsan.virtual.machine.devices import Machine
from torchsan.virtual.machine.ledger import Ledger
from torchsan.virtual.machine.memory import BLOCK, Allocator

WEIGHTS, GRADIENTS, STATE, ACTIVATIONS, BUFFERS = range(len(PARTS))
CONTEXT_BYTES, NCCL_BYTES, MOST_ALLOWED_SHARE = int(0.8 * (1 << 30)), 512 << 20, 8
MOST_MOMENTS, MOST_LISTED, MOST_CHANGES, MOST_GUESSES = 240, 6, 1 << 20, 100
SHARDS, LOSS_CHUNKS, LEAST_SAVING = 8, 8, 0.02
WRAPPERS = re.compile(r"_(\w+_wrapped_module|orig_mod)\.?")
LAYER = re.compile(r"(.*?\.)\d+\b")
COMMUNICATION = tuple(
    os.path.join(os.path.dirname(torch.__file__), *part) for part in (["distributed"], ["nn", "parallel"])
)
MODULES_FILE = MODULE_CALL_CODE.co_filename


@dataclass(slots=True, eq=False)
class Block:
    size: int
    part: int
    site: Site | None
    module: str
    is_from_forward: bool = False
    is_saved: bool = False
    """It lived from the forward pass until the backward pass."""
    is_layers_output: bool = False


Changes = list[tuple[Block, int, int]]
"""Each block with the bytes that it adds, and the bytes that are reserved then."""
Share = Callable[[Block], float]


class History:
    """One GPU's blocks, and their changes in the present step."""

    def __init__(self) -> None:
        self.live: dict[int, Block] = {}
        self.changes: Changes = []
        self.peak_reserved = self.times_exhausted = 0
        self.forecast: GpuForecast | None = None


class ForecastLog:
    def __init__(self) -> None:
        self._histories: defaultdict[int, History] = defaultdict(History)
        self._rank, self._world = 0, 1
        self._paths: dict[int, str] = {}
        self._nodes: dict[int, tuple[Site | None, str]] = {}
        """Where each node of the graph was made, by its number."""
        self._latest: Block | None = None
        self._logits: set[int] = set()
        self._guesses: set[tuple[str, int]] = set()
        self._has_one_sample = False
        self._is_in_forward = self._is_sharded = self._has_autocast = self._has_fp32_weights = False

    @bus.on(Allocated)
    def on_allocated(self, event: Allocated) -> None:
        history, (part, module) = self._histories[event.gpu], self._purpose()
        block = history.live[event.block] = Block(event.size, part, event.site, module)
        if (node := running_node()) is not None and not module:
            block.site, block.module = self._nodes.get(number_of_node(node), (event.site, ""))
        elif node is None and part == ACTIVATIONS:
            self._nodes[next_node_number() - 1], block.is_from_forward = (event.site, module), True
            self._has_autocast |= torch.is_autocast_enabled("cuda")
            if self._latest and _layer_of(self._latest) != _layer_of(block):
                self._latest.is_layers_output = True
            self._latest = block
        reserved = core.of_probe(Ledger).accounts[event.gpu].reserved.current
        history.peak_reserved = max(history.peak_reserved, reserved)
        history.changes.append((block, block.size, reserved))
        if (me := rank.current()) is not None:
            self._rank, self._world = me.number, me.world
        if len(history.changes) > MOST_CHANGES:
            self.write(event)

    @bus.on(Released)
    def on_released(self, event: Released) -> None:
        history = self._histories[event.gpu]
        if block := history.live.pop(event.block, None):
            block.is_saved = block.is_from_forward and running_node() is not None
            history.changes.append((block, -block.size, history.changes[-1][2] if history.changes else 0))

    def _purpose(self) -> tuple[int, str]:
        """Tell from the running code what an allocation is for, and in which module. `_name_blocks` knows better."""
        part = None
        for frame in outward(sys._getframe(3)):
            code = frame.f_code
            if code is MODULE_CALL_CODE:
                return part or ACTIVATIONS, self._paths.get(id(frame.f_locals["self"]), "")
            if code is STEP_WRAPPER_CODE:
                return BUFFERS, ""
            if code.co_filename is MODULES_FILE and code.co_name == "_apply":
                return WEIGHTS, ""
            if code.co_filename.startswith(COMMUNICATION) and ("fsdp" in code.co_filename or "dist" in code.co_name):
                part = BUFFERS
        return part or (ACTIVATIONS if self._is_in_forward or running_node() is not None else BUFFERS), ""

    @bus.on(ModelCall)
    def on_call(self, call: ModelCall) -> None:
        self._is_in_forward = True
        if id(call.module) not in self._paths:
            for path, module in paths_in(call.module, unwrap=True):
                path = self._paths.setdefault(id(module), WRAPPERS.sub("", path).strip(".") or type(module).__name__)
                self._name_blocks(module.parameters(recurse=False), WEIGHTS, path)
                self._name_blocks(module.buffers(recurse=False), BUFFERS, path)
        if call.is_outermost and (inputs := tensors_in((call.args, call.kwargs))):
            self._name_blocks(inputs, ACTIVATIONS)
            self._has_one_sample = not inputs[0].is_nested and inputs[0].shape[:1] == (1,)

    @bus.on(LossCalled)
    def on_loss(self, call: LossCalled) -> None:
        if call.name in ("cross_entropy", "nll_loss") and call.args:
            self._logits.update(round_up(call.args[0].numel() * width, BLOCK) for width in (2, 4))

    @bus.on(Backward, BackwardEnded)
    def on_backward(self, event: Backward | BackwardEnded) -> None:
        self._is_in_forward = False
        for optimizer in all_optimizers() if isinstance(event, BackwardEnded) else ():
            for weight in parameters_of(optimizer):
                self._name_company(weight, [TensorBase.grad.__get__(weight)], GRADIENTS)

    @bus.on(Step)
    def on_step(self, step: Step) -> None:
        for weight in parameters_of(step.optimizer):
            self._is_sharded |= type(weight) is not nn.Parameter or hasattr(weight, "_is_flat_param")
            self._has_fp32_weights |= weight.dtype is torch.float32
            self._name_blocks([weight], WEIGHTS)
            self._name_company(weight, [TensorBase.grad.__get__(weight)], GRADIENTS)
            self._name_company(weight, tensors_in(step.optimizer.state.get(weight)), STATE)
        for gpu, history in self._histories.items():
            account = core.of_probe(Ledger).accounts[gpu]
            if history.times_exhausted != account.times_exhausted:  # The script has caught that, and needs less now.
                history.times_exhausted, history.forecast = account.times_exhausted, None
                account.empty_cache()
                history.peak_reserved = account.reserved.current
                history.changes = [(block, block.size, history.peak_reserved) for block in history.live.values()]
        self.write(step)

    def _blocks_of(self, tensors: Iterable[Tensor | None]) -> Iterator[Block]:
        with no_torch_function():
            keys = [id(storage) for tensor in tensors if tensor is not None for storage in storages_of(tensor)]
        return (block for history in self._histories.values() for key in keys if (block := history.live.get(key)))

    def _name_blocks(self, tensors: Iterable[Tensor | None], part: int, module: str = "") -> None:
        for block in self._blocks_of(tensors):
            if part != ACTIVATIONS or block.part == BUFFERS:
                block.part, block.module = part, module or block.module

    def _name_company(self, weight: Tensor, tensors: list[Any], part: int) -> None:
        """Name what belongs to a weight, after the weight's module."""
        self._name_blocks(tensors, part, next((block.module for block in self._blocks_of([weight])), ""))

    @bus.on(MadeUpRead)
    def on_guess(self, _: MadeUpRead) -> None:
        reader = caller()  # `trunc_normal_` draws until it likes the values, which no script depends on.
        site = None if reader and reader.f_globals is vars(nn.init) else site_of(reader)
        if site and len(self._guesses) < MOST_GUESSES and (site.file, site.line) not in self._guesses:
            self._guesses.add((site.file, site.line))
            core.current.log.write(Kind.MADE_UP, **asdict(label(site)))  # type: ignore[arg-type]

    @bus.on(Exit, Crash)
    def write(self, event: object) -> None:
        """Log each forecast that has changed, and begin anew from the live blocks."""
        for gpu, history in list(self._histories.items()):
            changes, before, reserved = history.changes, history.forecast, history.peak_reserved
            history.changes = [(block, block.size, changes[-1][2]) for block in list(history.live.values())]
            # Of steps with equal peaks the latest is shown, since it is free of the set-up.
            to_beat = before.peak_allocated - isinstance(event, Step) if before else 0
            if changes and _peak(changes, lambda block: 1)[0] > to_beat:
                history.forecast = self._forecast(gpu, changes, reserved)
            elif before:
                history.forecast = replace(before, peak_reserved=reserved)
            if history.forecast and history.forecast != before:
                core.current.log.write(Kind.FORECAST, **asdict(history.forecast))
        self._nodes.clear()

    def _forecast(self, gpu: int, changes: Changes, reserved: int) -> GpuForecast:
        peak, end = _peak(changes, lambda block: 1)
        held = Counter[Block]()
        for block, size, _ in changes[: end + 1]:
            held[block] += size
        parts, modules, lines = dict.fromkeys(PARTS, 0), Counter[str](), Counter[tuple[str, int]]()
        sites: dict[tuple[str, int], Site] = {}
        for block, size in (+held).most_common():
            parts[PARTS[block.part]] += size
            modules[re.sub(r"(?<=\.)\d+\b", "*", block.module)] += size
            if block.site:
                sites.setdefault(line := (block.site.file, block.site.line), block.site)
                lines[line] += size
        del modules[""]
        capacity = int(core.of_probe(Allocator).capacity * core.of_probe(Ledger).accounts[gpu].fraction)
        allowance = min(CONTEXT_BYTES + NCCL_BYTES * (self._world > 1), capacity // MOST_ALLOWED_SHARE)
        marks = ((label(sites[line], whole_statement=True), size) for line, size in lines.most_common(MOST_LISTED))
        return GpuForecast(
            self._rank,
            gpu,
            core.of_probe(Machine).model.name,
            capacity,
            allowance,
            peak,
            reserved,
            max(core.steps_done() - 1, 0),
            label(changes[end][0].site, "the peak is reached here"),
            parts,
            dict(modules.most_common(MOST_LISTED)),
            [Holding(mark, size) for mark, size in marks if mark],
            _savings(changes, dict(self._alternatives(+held)), peak, capacity - allowance),
            _timeline(changes),
        )

    def _alternatives(self, held: Counter[Block]) -> Iterator[tuple[str, Share]]:
        """Yield changes to the job, each with the share of every block that it would leave."""
        halved = "the sample's length" if self._has_one_sample else "the batch"
        yield f"halve {halved}", lambda block: 0.5 if block.part == ACTIVATIONS else 1
        if (layers := len({_layer_of(block) for block in held if block.is_saved} - {None})) > 1:
            yield (
                "checkpoint each layer",
                lambda b: 1 / layers if b.is_saved and not b.is_layers_output and _layer_of(b) else 1,
            )
        shards = 2 if self._is_sharded else self._world if self._world > 1 else SHARDS
        how = "shard over twice the GPUs" if self._is_sharded else f"shard the model over {shards} GPUs with FSDP"
        yield how, lambda block: 1 / shards if block.part <= STATE else 1
        if self._has_fp32_weights and not self._is_sharded:
            yield "train in pure bf16", lambda block: 0.5 if block.part <= STATE else 1
            if not self._has_autocast:
                yield "compute under 16-bit autocast", lambda block: 0.5 if block.part == ACTIVATIONS else 1
        yield (
            f"compute the loss in {LOSS_CHUNKS} chunks",
            lambda block: 1 / LOSS_CHUNKS if block.part == ACTIVATIONS and block.size in self._logits else 1,
        )


def _layer_of(block: Block) -> str | None:
    return found[0] if (found := LAYER.match(block.module)) else None


def _savings(changes: Changes, alternatives: dict[str, Share], peak: int, room: int) -> dict[str, int]:
    """Work out what each change would save, the most first. If none makes room alone, add the best that do together."""
    saved = Counter({name: peak - _peak(changes, share)[0] for name, share in alternatives.items()})
    savings = {name: size for name, size in saved.most_common() if size > LEAST_SAVING * peak}
    names = list(savings)
    for count in range(2, len(names) + 1) if names and peak - savings[names[0]] > room else ():
        shares = [alternatives[name] for name in names[:count]]
        if (left := _peak(changes, functools.partial(_product, shares))[0]) <= room:
            return {" and ".join(names[:count]): peak - left, **savings}
    return savings


def _product(shares: list[Share], block: Block) -> float:
    return math.prod(share(block) for share in shares)


def _peak(changes: Changes, share: Share) -> tuple[int, int]:
    """Replay the changes with a share of each block. Return the peak, and the position at which it is reached."""
    totals = list(itertools.accumulate(int(size * share(block)) for block, size, _ in changes))
    return (peak := max(totals)), totals.index(peak)


def _timeline(changes: Changes) -> list[list[int]]:
    """Cut the step into equal spans of allocations, and keep the fullest moment of each."""
    sizes, start = [0] * len(PARTS), next((at for at, change in enumerate(changes) if change[1] < 0), 1) - 1
    moments: dict[int, list[int]] = {}
    for at, (block, size, reserved) in enumerate(changes):
        sizes[block.part] += size
        span = max(at - start, 0) * MOST_MOMENTS // (len(changes) - start)
        if span not in moments or sum(sizes) > sum(moments[span][:-1]):
            moments[span] = [*sizes, reserved]
    return list(moments.values())

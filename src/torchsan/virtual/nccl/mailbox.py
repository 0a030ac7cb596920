"""Carry collectives in a full-size rehearsal, where a few processes play the ranks of a job of any size.

The groups are torch's fake ones. Large payloads have no values, and cost nothing. Small ones are posted in a store, so
that ranks agree on what they tell each other. For a rank that is not played, the nearest played one speaks.
"""

import ctypes
import functools
import os
import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchsan.compat import dispatcher
from torchsan.compat.dispatcher import KeySet, Operator, Registrations
from torchsan.compat.gpus import store_of
from torchsan.compat.hollow import no_dispatch_modes, register_fake_backend, stock
from torchsan.compat.internals import finished_work, no_torch_function
from torchsan.config import cast
from torchsan.probe import bus, core
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.facts import facts_of
from torchsan.probe.values import tensors_among
from torchsan.virtual.hollow.skipping import overwrite
from torchsan.virtual.hollow.storage import is_hollow, is_made_up
from torchsan.virtual.machine.devices import HOST
from torchsan.virtual.nccl import gloo
from torchsan.virtual.operands import OperatorCall
from torchsan.virtual.unsupported import needs_real_gpu

MOST_FLOATS, MOST_BYTES = 1 << 14, 16 << 20
MOST_STAGES, MOST_SUMMONED = 16, 24
POLL_SECONDS, PATIENCE_SECONDS = 0.005, 600
IN_PLACE = ("allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_")
RETURN_ONLY_WORK = ("coalesced_", "alltoall_base_", "barrier", "send")
FOLDS = {"MAX": torch.maximum, "MIN": torch.minimum, "BOR": torch.bitwise_or, "BAND": torch.bitwise_and}
Letter = list[Tensor] | None
"""What a rank has put into a call, or None if that has no values."""


class Mailbox:
    def __init__(self) -> None:
        self._counts: Counter[object] = Counter()

    def rendezvous(self, original: Any, url: str, rank: int, world: int, **more: Any) -> Iterator[Any]:
        """Meet in a file, whatever address the script names: most of the job's ranks will never come."""
        rank = int(os.environ.get("RANK", -1)) if rank < 0 else rank
        world = int(os.environ.get("WORLD_SIZE", -1)) if world < 0 else world
        if min(rank, world) < 0:
            yield from original(url, rank, world, **more)  # It has the words for that.
        os.environ.setdefault(cast.ROLE, "")
        if (
            (options := core.current.options).nodes not in (None, 1)
            and not cast.is_launched()
            and world <= options.virtual_gpus
        ):
            what = f"--nodes cannot enlarge this job, since the script itself has set its size to {world}"
            needs_real_gpu(what, "tell the script the number of nodes too, or start it with torchrun")
        self._counts.clear()
        file = dist.FileStore(os.path.join(options.stage, "store"), 1 << 30)
        yield dist.PrefixStore(f"{world}/{file.add(f'joins/{world}/{rank}', 1)}", file), rank, world

    @property
    def store(self) -> Any:
        return store_of(dist.group.WORLD.group_name)  # type: ignore[union-attr]

    def carry(self, call: OperatorCall, group: Any) -> Any:
        packet, members = call.operator.packet, dist.get_process_group_ranks(group)
        if packet == "recv_any_source_":
            needs_real_gpu("--full-size cannot receive from any source", "name the rank that sends")
        outputs = [] if packet == "send" or "barrier" in packet else tensors_among(call.args[:1])
        work, exchange = finished_work(outputs), _Exchange(self, call, members, group.rank())
        if packet == "recv_":  # The matching send may wait for one of ours.
            core.of_probe(gloo.Deferred)[work] = functools.partial(_unseen, exchange.deliver, outputs)
        else:
            _unseen(exchange.post)
            _unseen(exchange.deliver, outputs)
        if packet == "monitored_barrier_":
            return None
        is_alone = packet.endswith(RETURN_ONLY_WORK) or packet in ("reduce_", "gather_", "recv_")
        return work.boxed() if is_alone else (call.args[0], work.boxed())

    def number(self, channel: object) -> int:
        self._counts[channel] += 1
        return self._counts[channel]

    def summon(self, rank: int) -> bool:
        """Have a rank played, unless too many are. Return whether it is."""
        if rank in self.played or self.store.check([f"summoned/{rank}"]):
            return True
        if not cast.is_launched() or self.store.add("summoned", 0) >= MOST_SUMMONED:
            return False
        if self.store.add(f"summoned/{rank}", 1) == 1:
            self.store.add("summoned", 1)
            cast.summon(rank)
        return True

    @property
    def played(self) -> list[int]:
        return cast.played(dist.get_world_size(), core.current.options.nodes)

    def wait_for(self, key: str, sender: int) -> Letter:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self.store.check([key]):
            if time.monotonic() > deadline:
                needs_real_gpu(f"rank {sender} has not made the call that this one waits for", "rehearse fewer ranks")
            time.sleep(POLL_SECONDS)
        parts = pickle.loads(self.store.get(key))
        return None if parts is None else [_unpacked(*part) for part in parts]


class _Exchange:
    """One call. Ranks are numbered within its group."""

    def __init__(self, mailbox: Mailbox, call: OperatorCall, members: list[int], me: int) -> None:
        self.mailbox, self.call, self.members, self.me, self.given = mailbox, call, members, me, call.arguments()
        self.packet, self.first = call.operator.packet, min(members)
        ends = self.given.get("src", me), self.given.get("dst", me)
        channel = hash(tuple(member - self.first for member in members)), ends[0] != ends[1] and ends
        self.name = f"{channel}/{mailbox.number((channel, self.first))}"
        is_own = self.packet in IN_PLACE or self.packet == "send"
        self.inputs = tensors_among(call.args[:1] if is_own else call.args[1:2])
        if channel[1] and self.first == 0 and len(members) <= MOST_STAGES:  # A pipeline, whose stages all differ.
            for member in members:
                mailbox.summon(member)

    def post(self) -> None:
        is_known = _is_carried(self.inputs)
        parts = [_packed(tensor) for tensor in self.inputs] if is_known else None
        self.mailbox.store.set(f"{self.name}/{self.first}/{self.me}", pickle.dumps(parts))

    def deliver(self, outputs: list[Tensor]) -> None:
        if "barrier" in self.packet:
            self._from_all()
        elif outputs and not (self.packet == "reduce_" and self.given["root_rank"] != self.me):
            values = self._values(outputs) if _is_carried(outputs) else None
            is_whole = values is not None and [each.numel() for each in values] == [each.numel() for each in outputs]
            for at, output in enumerate(outputs):
                if values is not None and is_whole:  # If not, the ranks' logs will prove a mismatch.
                    output.detach().copy_(values[at].view(output.shape))
                    facts_of(output.untyped_storage()).is_made_up |= is_made_up(values[at])
                else:
                    overwrite(output.detach(), is_replaced=self.packet not in IN_PLACE or self._is_receiving())

    def _is_receiving(self) -> bool:
        return self.packet == "broadcast_" and self.given["root_rank"] != self.me

    def _values(self, outputs: list[Tensor]) -> Letter:
        if self.packet in ("broadcast_", "scatter_", "recv_"):
            letter = self._from(self.given["src" if self.packet == "recv_" else "root_rank"], outputs[0])
            return letter and (letter[self.me : self.me + 1] if self.packet == "scatter_" else letter)
        if "alltoall" in self.packet and any(self.given.get(f"{end}put_split_sizes") for end in ("in", "out")):
            return None
        letters: Any = self._from_all() if _is_carried(self.inputs) else [None]
        if any(letter is None or len(letter) != len(self.inputs) for letter in letters):
            return None
        try:
            values = self._combined(letters)
        except RuntimeError:  # The ranks' sizes differ.
            return None
        for value in values:
            facts_of(value.untyped_storage()).is_made_up |= any(is_made_up(each[0]) for each in letters)
        return values

    def _combined(self, letters: list[list[Tensor]]) -> list[Tensor]:
        packet, size, columns = self.packet, len(letters), list(zip(*letters, strict=True))
        if packet in ("allgather_", "gather_", "allgather_coalesced_"):
            return [tensor for letter in letters for tensor in letter]
        if packet == "alltoall_":
            return list(columns[self.me])
        if packet == "alltoall_base_":
            return [torch.cat([tensor.view(size, -1)[self.me] for tensor in columns[0]])]
        if "allgather" in packet:
            return [torch.cat(column) for column in columns]
        if packet == "reduce_scatter_":
            columns = [columns[self.me]]
        elif "scatter" in packet:
            columns = [tuple(tensor.view(size, -1)[self.me] for tensor in column) for column in columns]
        reduction = gloo.reduction_of(self.call) or ""
        if reduction in FOLDS:
            return [functools.reduce(FOLDS[reduction], column) for column in columns]
        totals = [torch.stack(column).prod(0) if reduction == "PRODUCT" else sum(column) for column in columns]
        return [total / size if reduction in ("AVG", "PREMUL_SUM") else total for total in totals]  # type: ignore[misc]

    def _from_all(self) -> list[Letter]:
        played = self.mailbox.played
        present = [at for at, member in enumerate(self.members) if member in played or at == self.me]
        letters = {at: self._letter(self.first, at) for at in present}
        return [letters[min(present, key=lambda other: abs(other - at))] for at in range(len(self.members))]

    def _from(self, sender: int, output: Tensor) -> Letter:
        """Return one rank's letter. For a rank that is not played, its twin in the group of rank 0 speaks."""
        if sender == self.me or self.members[sender] in self.mailbox.played:
            return self._letter(self.first, sender)
        if output.is_floating_point():
            return None
        if not self.mailbox.summon(self.members[sender] - self.first):
            needs_real_gpu(f"this needs a value from rank {self.members[sender]}, which is not played")
        return self._letter(0, sender)

    def _letter(self, first: int, sender: int) -> Letter:
        return self.mailbox.wait_for(f"{self.name}/{first}/{sender}", self.members[sender] - self.first + first)


def _unseen(function: Callable[..., None], *args: Any) -> None:
    with no_torch_function(), no_dispatch_modes(), torch.no_grad(), bus.muted(), dispatcher.excluded(dispatcher.INNER):
        function(*args)


def _is_carried(tensors: list[Tensor]) -> bool:
    floats = sum(tensor.numel() for tensor in tensors if tensor.is_floating_point())
    is_small = floats <= MOST_FLOATS and sum(tensor.nbytes for tensor in tensors) <= MOST_BYTES
    return is_small and all(tensor.layout is torch.strided and not is_hollow(tensor) for tensor in tensors)


def _packed(tensor: Tensor) -> tuple[bytes, torch.dtype, bool]:
    flat = stock.empty(tensor.numel(), dtype=tensor.dtype, device=HOST).copy_(tensor.detach().flatten())
    return ctypes.string_at(flat.data_ptr(), flat.nbytes), tensor.dtype, is_made_up(tensor)


def _unpacked(data: bytes, dtype: torch.dtype, is_guess: bool) -> Tensor:
    tensor: Tensor = stock.frombuffer(bytearray(data), dtype=dtype) if data else stock.empty(0, dtype=dtype)
    facts_of(tensor.untyped_storage()).is_made_up = is_guess
    return tensor


def _carry(operator: Operator, keys: KeySet, /, *args: Any, **kwargs: Any) -> Any:
    call = OperatorCall(operator, keys, args, kwargs)
    return core.of_probe(Mailbox).carry(call, dist.ProcessGroup.unbox(call.arguments()["process_group"]))


def install(patches: Patches, registrations: Registrations) -> None:
    register_fake_backend()
    patches.wrap(dist.distributed_c10d, "rendezvous", core.of_probe(Mailbox).rendezvous)
    for operator in map(Operator, dispatcher.operator_names()):
        if operator.namespace == "c10d" and operator.packet != "check_for_nan":
            registrations.override(operator.name, dispatcher.CPU, functools.partial(_carry, operator))

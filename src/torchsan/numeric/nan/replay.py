"""Run a tape again on stand-ins for its tensors, under the replay mode. No line of the script's loop runs."""

import contextlib
import functools
import io
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torchsan.compat.internals import (
    HOOK_MARKER,
    MODULE_CALL_CODE,
    MODULE_TABLES,
    TensorBase,
    no_torch_function,
    with_contents,
)
from torchsan.compat.modes import only_default_device
from torchsan.numeric.measure import bad_places, extent_of, is_finite, non_finite
from torchsan.numeric.models import Models
from torchsan.numeric.nan.hooks import Hooks
from torchsan.numeric.nan.replay_mode import CannotReplay, ReplayMode, earliest, is_distributed
from torchsan.numeric.nan.sources import NanSource, Operation, SourceKind
from torchsan.numeric.nan.whole_call import Settings, WholeCall
from torchsan.numeric.tape import call_state
from torchsan.numeric.tape.calls import SEQUENCES, Tape, TapedCall, Value, copy_of_memory, values_in
from torchsan.numeric.tape.module_calls import LOSSES, STOCK, StockModule
from torchsan.numeric.tape.shards import Gathered
from torchsan.numeric.tape.whole import WholeModule
from torchsan.probe import bus, core
from torchsan.probe.code.frames import Owner, Site, is_users_function, outward, owner_of
from torchsan.probe.code.module_paths import describe_module
from torchsan.probe.loop.constructions import built_at
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.facts import facts_of
from torchsan.probe.tensors.origins import storage_of
from torchsan.probe.values import leaves_of
from torchsan.virtual.machine.thread_state import placed

GONE = "a tensor that it needs is gone"


class Resort(Enum):
    """What a replay does only after one without it has found nothing."""

    MOVE_BACK = auto()
    """Put the weights back on the GPU that they have left since."""
    POISON_EMPTY = auto()
    RUN_HOOKS = auto()


class Replay:
    def __init__(self, models: Models, *resorts: Resort) -> None:
        self.mode = ReplayMode(self._locate, poisons_empty=Resort.POISON_EMPTY in resorts)
        self._hooks = Hooks(self.mode, are_run=Resort.RUN_HOOKS in resorts)
        self._moves_back, self._has_moved_tensors = Resort.MOVE_BACK in resorts, False
        self.obstacle: str | None = None
        """Why a call could not be replayed: the first reason, unless that is `GONE` and a later one says more."""
        self.run_again: list[str] = []
        """The classes of the modules whose own code has run."""
        self._models = models
        self._whole: WholeCall | None = None
        self._call: TapedCall | None = None
        self._results: dict[int, Tensor] = {}
        self._kept: dict[int, Tensor] = {}
        """The tapes' kept inputs, by the id of their `Value`."""
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        """Each real tensor with its stand-in, by the real one's id."""
        self._memories: dict[int, Tensor] = {}
        self._twins: dict[int, tuple[nn.Module, nn.Module]] = {}

    def resorts(self) -> list[Resort]:
        """Return what could make another replay come out otherwise."""
        matters = {
            Resort.MOVE_BACK: self._has_moved_tensors and self.obstacle is not None,
            Resort.POISON_EMPTY: self.mode.has_seen_empty,
            Resort.RUN_HOOKS: self._hooks.exist,
        }
        return [resort for resort in Resort if matters[resort]]

    def run(self, tape: Tape, needed: Sequence[Value] = ()) -> None:
        """Replay the tape. The results that are `needed` are kept, even if the script's own are gone."""
        self._kept |= tape.kept
        for reference, copy in tape.copies.values():
            if copy is not None and (storage := reference()) is not None:
                self._memories.setdefault(id(storage), copy.clone())
        last_uses = {
            id(value): position
            for position, call in enumerate(tape.calls)
            for value in values_in((call.results, call.args, call.kwargs))
        }
        last_uses.update(dict.fromkeys(map(id, needed), -1))
        for position, call in enumerate(list(tape.calls)):
            self._call, self.mode.received = call, [*tape.received.get(position, ())]
            try:
                self._bind(call.results, self._run_call(call, tape, position))
            except Exception as error:
                self._fall_back_on_real_results(call, error)
            for value in values_in((call.results, call.args, call.kwargs)):
                if last_uses.get(id(value)) == position and value() is None:
                    self._results.pop(id(value), None)
        self._call, self.mode.received = None, [*tape.received.get(len(tape.calls), ())]
        for value in tape.values.values():  # The next tape takes these from outside.
            if (real := value()) is not None and real.grad_fn is not None and id(value) in self._results:
                self._stand_ins[id(real)] = real, self._results[id(value)]

    def source_of(self, value: Value) -> NanSource | None:
        """Return the source of what is non-finite in the tensor, as the tape left it."""
        tensor = self.resolve(value)
        if value.is_result and is_finite(tensor):
            # A stock module updates the stand-in for its buffer, even for one that was made on this tape.
            return self.mode.source_of(self._stand_ins[id(value())][1]) if id(value()) in self._stand_ins else None
        return self.mode.source_of(tensor)

    def source_in_backward(self, outputs: Sequence[Value], seeds: Any, spoiled: Sequence[Tensor]) -> NanSource | None:
        """Replay the backward pass, and return the source of what spoils the gradients (of `spoiled`, if any)."""
        roots = [self.resolve(value) for value in outputs]
        leaves = leaves_of(roots)
        reals = {id(stand_in): real for real, stand_in in self._stand_ins.values()}
        self.mode.latest = None
        try:
            with self.mode, torch.no_grad():
                gradients = torch.autograd.grad(roots, leaves, seeds, allow_unused=True)
                pairs = [
                    (leaf, self._hooks.apply(reals.get(id(leaf)), leaf, gradient))
                    for leaf, gradient in zip(leaves, gradients, strict=True)
                    if gradient is not None
                ]
        except Exception as error:
            self._note(error)
            return self.mode.latest
        wanted = {id(self._stand_ins[id(real)][1]) for real in spoiled if id(real) in self._stand_ins}
        wanted &= set(map(id, leaves))  # FSDP's shards are not the weights that the pass used.
        bad = non_finite([gradient for leaf, gradient in pairs if id(leaf) in wanted or not wanted])
        return earliest(filter(None, map(self.mode.source_of, bad)))

    def source_in_edits(self, tape: Tape, weight: Tensor) -> NanSource | None:
        """Replay the tape from a weight that is finite again, and return the source of what spoils it."""
        self._memories[id(storage_of(weight))] = copy_of_memory(weight).nan_to_num(1.0, 1.0, 1.0)
        self.run(tape)
        return self.mode.source_of(self._stand_in(weight))

    def source_in_code(self, code: Callable[[], object], own: list[Tensor], result: Tensor) -> NanSource | None:
        """Run code that may write to these tensors only, and return the source of what it spoils in the result."""
        for tensor in own:
            self.mode.stands_for(tensor, tensor, is_copy=True)
        with contextlib.suppress(Exception), self.mode:
            code()
        source = self.mode.source_of(result) if non_finite([result]) else None
        return source if source and source.kind is SourceKind.FORWARD else None

    def resolve(self, named: Any) -> Any:
        if isinstance(named, Value):
            if (result := self._results.get(id(named))) is not None:
                return result
            if (real := named()) is None and (real := self._kept.get(id(named))) is None:
                raise CannotReplay(GONE)
            return self._stand_in(real)
        if type(named) in SEQUENCES:
            return type(named)(map(self.resolve, named))
        if isinstance(named, tuple) and hasattr(named, "_fields"):
            return tuple.__new__(type(named), map(self.resolve, named))
        if type(named) is dict:
            return {key: self.resolve(each) for key, each in named.items()}
        return named.clone_state() if isinstance(named, torch.Generator) else named

    def _run_call(self, call: TapedCall, tape: Tape, position: int) -> Any:
        if isinstance(call.function, WholeModule):
            later = {(owner, name): was for (at, owner, name), was in reversed(tape.settings.items()) if at > position}
            return self._run_whole(call, call.function, later)
        return self._run(
            call, self._twin_of(call.function) if isinstance(call.function, StockModule) else call.function
        )

    def _run_whole(self, call: TapedCall, whole: WholeModule, settings: Settings) -> Any:
        self.run_again.append(call.name)
        self._whole, self.mode.latest = WholeCall(whole, self._stand_in), None
        try:
            return self._whole.run(functools.partial(self._run, call), settings)
        except Exception:
            if not whole.has_raised:
                raise
            if source := self.mode.latest:  # It has refused that value again.
                self.mode.blame(refused := torch.full((), torch.nan), source)
            return refused if source else torch.zeros(())
        finally:
            self._whole = None

    def _run(self, call: TapedCall, function: Any) -> Any:
        args, kwargs = self.resolve(call.args), self.resolve(call.kwargs)
        if call.name == "register_hook":
            return self._hooks.add_to_result(*args)
        if call.randomness is not None:
            call.randomness.restore()
        with contextlib.ExitStack() as stack:
            if call.scope and call.scope.device is not None:
                stack.enter_context(torch.cuda.device(call.scope.device))
            for context in torch.set_grad_enabled(call.has_grad), call_state.under(call.autocast), self.mode:
                stack.enter_context(context)
            result = placed(call.placement, function, *args, **kwargs) if call.placement else function(*args, **kwargs)
        if call.name == HOOK_MARKER:
            self._hooks.add_to_module(call, result)
        return args[0] if result is None and args else result

    def _bind(self, named: Any, result: Any) -> None:
        if isinstance(named, Value) and isinstance(result, Tensor):
            self._results[id(named)] = result
        elif isinstance(named, list):
            for each, part in zip(named, result.values() if isinstance(result, dict) else result, strict=False):
                self._bind(each, part)

    def _fall_back_on_real_results(self, call: TapedCall, error: Exception) -> None:
        """Let the replay go on past a failed call, from those of its real results that are still alive."""
        self._note(error)
        for value in values_in(call.results):
            with contextlib.suppress(CannotReplay):
                if (real := value()) is not None and not (made := extent_of(real)).is_finite:
                    source = NanSource(
                        SourceKind.OUTSIDE, self._locate(call.name, None), made, place=bad_places(real)[0], tensor=real
                    )
                    self.mode.blame(self._stand_in(real), source)

    def _note(self, error: Exception) -> None:
        if not isinstance(error, CannotReplay):
            self.obstacle = self.obstacle or f"`{self._call.name if self._call else 'backward'}` failed"
        elif self.obstacle in (None, GONE):  # Tensors are also gone for calls that don't matter, as `model.cuda()`.
            self.obstacle = str(error)

    def _stand_in(self, real: Tensor) -> Tensor:
        """Return a tensor that shares only its memory with the real one, or a copy of that if the tape wrote to it."""
        if id(real) not in self._stand_ins:
            stand_in, is_copy = self._as_it_was(real)
            self.mode.stands_for(stand_in, real, is_copy=is_copy)
            self._stand_ins[id(real)] = real, stand_in.requires_grad_() if real.requires_grad else stand_in
        return self._stand_ins[id(real)][1]

    def _as_it_was(self, real: Tensor) -> tuple[Tensor, bool]:
        """Return the tensor's values at the start of the tape, and whether the replay may write to them."""
        if is_distributed(type(real)):
            return with_contents(real, lambda shard: self._as_it_was(shard)[0]), False
        storage = storage_of(real)
        if real.layout is torch.strided and storage is None:
            raise CannotReplay("a tensor that it needs is of a class that wraps others")
        if storage is not None and real.numel() and not storage.nbytes():
            if (kept := core.of_episode(Gathered).of(storage)) is None or kept.copy is None:
                raise CannotReplay("the sharded weights are too large to keep; a smaller model or virtual GPUs may do")
            return real.new_empty(0).set_(kept.copy, real.storage_offset(), real.shape, real.stride()), False
        if (memory := self._memories.get(id(storage))) is not None and memory.dtype == real.dtype:
            return memory.as_strided(real.shape, real.stride(), real.storage_offset()).detach(), True
        values, gpu = TensorBase.data.__get__(real), facts_of(storage).left
        self._has_moved_tensors |= gpu is not None
        return values.to(gpu) if gpu is not None and self._moves_back else values, False

    def _twin_of(self, stock: StockModule) -> nn.Module:
        if (module := stock.get()) is None:
            raise CannotReplay("a module that it needs is gone")
        twin = self._twin(module)
        return twin if twin.training == stock.was_training else twin.train(stock.was_training)

    def _twin(self, module: nn.Module) -> nn.Module:
        def mirrored(held: Any) -> Any:
            if type(held) is list:
                return list(map(mirrored, held))
            if isinstance(held, nn.Module):
                return self._twin(held)
            return self._stand_in(held) if isinstance(held, Tensor) else held

        twin = object.__new__(type(module))
        for name, held in vars(module).items():
            is_table = name in MODULE_TABLES
            vars(twin)[name] = {key: mirrored(each) for key, each in held.items()} if is_table else mirrored(held)
        self._twins[id(twin)] = twin, module
        return twin

    def _locate(self, operator: str, frame: FrameType | None) -> Operation:
        """Describe an operator by the innermost stock module, or line of the user's Function, that the replay is in."""
        call, module, site, library = self._call, None, None, None
        for each in outward(frame):
            if each.f_code in ENTRIES:
                break
            if module is None and each.f_code is MODULE_CALL_CODE:
                twin = each.f_locals["self"]
                module = self._whole.original_of(twin) if self._whole else self._twins.get(id(twin), (None, None))[1]
            if site is None and (owner := owner_of(each.f_code.co_filename)) is Owner.USER:
                site = Site(each.f_code, each.f_lasti)
            elif site is None and library is None and owner is Owner.LIBRARY:
                library = Site(each.f_code, each.f_lasti)
        if call is None:
            return Operation(operator, operator, site, library=library)
        function = call.name if module is None else type(module).__name__
        if self._whole and (type(module) not in STOCK or type(module) in LOSSES):
            function = self._whole.function
        elif module is None and callable(call.function) and is_users_function(call.function):  # It was compiled.
            function = operator
        if module is None and call.scope:
            module = call.scope.module()
        path = None if module is None else describe_module(module, self._models.path_of(module))
        library = library if site else library or call.library
        setup = _setup_of(module) if library and module is not None else None
        return Operation(operator, function, site or call.site, path, library=library, setup=setup)


def _setup_of(module: nn.Module) -> Site | None:
    with no_torch_function():
        halved = (facts_of(storage_of(weight)).halved for weight in module.parameters())
        return next(iter(next(halved, ()) or built_at(module)), None)


ENTRIES = [vars(Replay)[name].__code__ for name in ("_run", "source_in_backward", "source_in_code")]
"""The frames at which a replay enters other code."""


@contextlib.contextmanager
def no_trace_left() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for context in (
            only_default_device(),
            bus.muted(),
            torch.inference_mode(False),
            call_state.under(()),
            torch.autograd.set_detect_anomaly(False),
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            stack.enter_context(context)
        if "torch._dynamo" in sys.modules:
            with contextlib.suppress(RuntimeError):  # It is refused within compiled code.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback((patches := Patches()).undo)
        patches.set(DistributedDataParallel, forward=lambda ddp, *args, **kwargs: ddp.module(*args, **kwargs))
        stack.callback(call_state.randomness().restore)
        yield

"""A sample's output depends on that sample and on no other, and a next-token prediction on the past alone.

This is measured once for each model, in rehearsals only, and after two steps: layers that start at zero would hide it.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from torchsan.checks import edits
from torchsan.checks.check import on
from torchsan.checks.labels import label, label_at
from torchsan.checks.training.experiment import Change, Experiment, Operation, Unfit, can_be_copied
from torchsan.checks.training.layers import Layers
from torchsan.checks.training.opening import Review, early_or_sampled, is_looking, is_readable
from torchsan.compat.internals import tree_map
from torchsan.findings import Finding
from torchsan.findings.rules.training import IGNORES_INPUT, MIXES_SAMPLES, SEES_FUTURE, WRONG_TARGET
from torchsan.numeric.tape import call_state
from torchsan.probe import bus, core
from torchsan.probe.code import source
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.dataparallel.parallel_call import Arguments
from torchsan.probe.events.loop import BackwardEnded, Batch, LossCalled, ModelCall
from torchsan.probe.loop.function_mode import unwatched
from torchsan.runlog import Kind

STEPS_BEFORE, MOST_MODELS, LEAST_SAMPLES = 2, 8, 3
RECURRENT_LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
SEQUENCE_LAYERS = (*RECURRENT_LAYERS, "multi_head_attention_forward", "scaled_dot_product_attention")
QUANTISING = ("argmin", "argmax", "round", "sign", "gt", "ge", "__gt__", "__ge__")
GATES = ("mul", "where", "masked_fill")
RESHAPES = ("view", "reshape", "view_as", "reshape_as")
NORMALISING = ("softmax", "log_softmax", "normalize")
NO_CALL = "no module was called on a batch from the third step on"
WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


class Dependence:
    def __init__(self) -> None:
        self._first_step = WeakIdKeyDictionary()
        """For each model, the step in which it was first trained. None once it has been measured."""
        self._due: list[Experiment] = []
        self._targets: list[tuple[Tensor, int, Stack]] = []
        self._batch_sizes: set[int | None] = set()
        self._measured = 0
        self._obstacle: str | None = None

    @on(Batch)
    @early_or_sampled
    def note_batch(self, batch: Batch) -> None:
        is_stacked = batch.loader is not None and batch.loader.collate_fn is torch.utils.data.default_collate
        if is_stacked and batch.loader is not None:
            self._batch_sizes.add(batch.loader.batch_size)

    @on(ModelCall)
    @early_or_sampled
    def note_call(self, call: ModelCall) -> None:
        model = call.module.module if isinstance(call.module, WRAPPERS) else call.module
        if not (core.current.options.is_rehearsal and torch.is_grad_enabled()) or self._measured >= MOST_MODELS:
            return
        if (
            first := self._first_step.setdefault(model, core.steps_done())
        ) is None or core.steps_done() < first + STEPS_BEFORE:
            return
        self._first_step[model] = None
        given = Arguments(call.args, call.kwargs).tensors()
        if all(map(is_readable, given)) and any(each.requires_grad for each in model.parameters()):
            copies = {id(each): each.detach().clone() for each in given}
            arguments = Arguments(*tree_map(lambda each: copies.get(id(each), each), (call.args, call.kwargs)))
            if (main := next((each for each in copies.values() if each.dim() > 1), None)) is not None:
                self._measured += 1
                self._due.append(Experiment(model, arguments, main, call_state.autocast()))

    @on(LossCalled)
    @early_or_sampled
    def note_targets(self, loss: LossCalled) -> None:
        target = loss.args[1] if loss.args[1:] else loss.kwargs.get("target")
        if self._due and loss.name in ("cross_entropy", "nll_loss") and target is not None and is_readable(target):
            kept = target.new_empty(0) if target.is_floating_point() else target.detach().clone()  # Only text is read.
            self._targets.append((kept, loss.kwargs.get("ignore_index", -100), user_stack()))

    @on(BackwardEnded)
    @bus.only_while(lambda self: is_looking() or self._due)
    def measure(self, _: BackwardEnded) -> Finding | None:
        """Experiment once the pass has freed its activations, whose memory then serves for the copies."""
        if not self._due:
            return None
        due, targets, self._due, self._targets = self._due, self._targets, [], []
        return next(filter(None, (unwatched(self._measure, each, targets) for each in due)), None)

    def _measure(self, experiment: Experiment, targets: list[tuple[Tensor, int, Stack]]) -> Finding | None:
        if not can_be_copied(experiment.model):
            self._note_obstacle("it is too large, sharded or compiled, or cannot be copied apart from its state")
            return None
        try:
            found = self._judge(experiment, targets)
        except Unfit:
            self._note_obstacle("its copy fails, routes samples by their values, or needs other ranks")
            return None
        self._note_obstacle("" if experiment.output else "it returns no prediction that comes from its input")
        return found

    def _judge(self, experiment: Experiment, targets: list[tuple[Tensor, int, Stack]]) -> Finding | None:
        pairs = [(tokens, target) for target in targets for tokens in experiment.arguments.tensors()]
        texts = (_as_text(tokens, *target) for tokens, target in pairs)
        # A decoder's input is one token short. The source of a task that copies may be seen whole.
        text = min(filter(None, texts), key=lambda each: each.tokens.numel(), default=None)
        copied = [(tokens, target[2]) for tokens, target in pairs if not text and _is_copy(tokens, target[0])]
        if len(targets) == 1 and not text and any(_as_text(tokens, *target, ahead=2) for tokens, target in pairs):
            return _shifted_twice(targets[0][2])
        other = replace(experiment)
        experiment.input = text.tokens if text else copied[-1][0] if copied else experiment.input
        experiment.start()
        if not experiment.output:
            return None
        sizes = experiment.input.shape
        is_batch_first = sizes[0] in self._batch_sizes and sizes[1] not in self._batch_sizes
        batch = 1 - text.time if text else 0 if is_batch_first else None
        found = _ignored(experiment) or _mixed(experiment, batch) or (text and _leaked(experiment, text))
        if text and not found and other.input is not text.tokens:  # An encoder's input.
            other.start()
            return _mixed(other, batch if other.input.dim() == 2 else None) if other.output else None
        views = (Text(tokens, time, [], loss) for tokens, loss in copied[-1:] for time in (1, 0))
        return found or next(filter(None, (_unshifted(experiment, each) for each in views)), None)

    def _note_obstacle(self, obstacle: str) -> None:
        """Tell the verdict why no experiment has been made so far, or with "", that one has."""
        if self._obstacle not in ("", obstacle):
            self._obstacle = obstacle
            core.current.log.write(Kind.EXPERIMENT, obstacle=obstacle)

    @on(Review)
    def note_none(self, _: Review) -> None:
        if self._obstacle is None and core.steps_done():
            is_rehearsal = core.current.options.is_rehearsal
            self._note_obstacle(NO_CALL if is_rehearsal else "only a rehearsal makes them")


class Text(NamedTuple):
    """Tokens whose targets are the tokens that follow them."""

    tokens: Tensor
    time: int
    scored: list[int]
    """The positions that have a target."""
    loss: Stack


def _as_text(tokens: Tensor, target: Tensor, ignored: int, loss: Stack, ahead: int = 1) -> Text | None:
    if tokens.dim() != 2 or tokens.is_floating_point() or target.is_floating_point():
        return None
    for time in 1, 0:
        rows, length = tokens.size(1 - time), tokens.size(time)
        if length > 3 and target.numel() in (rows * length, rows * (length - 1)):
            given = (tokens if time else tokens.T).cpu()
            wanted = (target.reshape(rows, -1) if time else target.reshape(-1, rows).T).cpu()[:, : length - ahead]
            is_scored = wanted != ignored
            is_next = (wanted == given[:, ahead:])[is_scored].all()
            if is_next and (wanted != given[:, ahead - 1 : -1])[is_scored].sum() >= 8:
                return Text(tokens, time, is_scored.all(0).nonzero().flatten().tolist(), loss)
    return None


def _shifted_twice(loss: Stack) -> Finding:
    return Finding(
        WRONG_TARGET,
        "the target at each position is the token after the next, so the model never learns to predict the next one",
        cause=label_at(loss, "gets targets that have been shifted twice"),
        fix="shift them only once; a model that takes `labels`, as those of Transformers do, shifts them itself",
    )


def _is_copy(tokens: Tensor, target: Tensor) -> bool:
    is_text = tokens.dim() == 2 and not tokens.is_floating_point() and tokens.numel() == target.numel() >= 16
    return is_text and tokens.dtype == target.dtype and torch.equal(tokens.cpu().flatten(), target.cpu().flatten())


def _first_to_blame(experiment: Experiment, is_wrong: Callable[[int], bool | None]) -> int | None:
    """Find the operation since which the output has been wrong. One that cannot be judged is as its operands are."""
    if is_wrong(experiment.output) is False:
        return None
    blamed: list[int | None] = [None]
    for number, operation in enumerate(experiment.operations[1 : experiment.output + 1], 1):
        inherited = min((each for operand in operation.operands if (each := blamed[operand])), default=None)
        verdict = is_wrong(number)
        blamed.append(inherited if verdict is None else (inherited or number) if verdict else None)
    return blamed[-1]


def _rolled(tensor: Tensor, dim: int, part: slice) -> Tensor:
    """Give each index of the part the values of the next one."""
    changed = tensor.clone()
    rows, given = changed.movedim(dim, 0), tensor.movedim(dim, 0)
    rows[:-1][part] = given[1:][part]
    if part.stop is None:
        rows[-1] = given[0]
    return changed


def _mixing(experiment: Experiment, dim: int) -> int | None:
    """Return the operation after which no dimension keeps the first sample apart from the others."""
    makers = (functools.partial(_rolled, experiment.input, dim, part) for part in (slice(1), slice(1, None)))
    first, others = map(experiment.changes, makers)

    def is_mixed(number: int) -> bool:
        pairs = list(zip(first(number).along, others(number).along, strict=False))
        return bool(pairs) and not any(one.isdisjoint(other) for one, other in pairs)

    return _first_to_blame(experiment, is_mixed)


def _mixed(experiment: Experiment, batch: int | None) -> Finding | None:
    """Unless the loader or the text says where the samples are, the model may be time-major."""
    count, output = experiment.input.size(batch or 0), experiment.operations[experiment.output].shape
    if count < LEAST_SAMPLES or not any(size % count == 0 for size in output[:2]):
        return None
    if (number := _mixing(experiment, batch or 0)) is None:
        return None
    guilty = experiment.operations[number]
    before, after = list(guilty.given[0]), list(guilty.shape)
    is_batched = batch is not None or (min(before[:2]) > 1 and len(before) > 1 + (guilty.name in SEQUENCE_LAYERS))
    may_be_time_major = batch is None and experiment.input.dim() != 4
    is_grid = experiment.input.dim() > 2 and output[:2] == experiment.input.shape[:2]  # Of agents, or axial.
    is_grid &= guilty.name not in NORMALISING
    if not is_batched or (may_be_time_major and (is_grid or _mixing(experiment, 1) is None)):
        return None
    message = f"each sample's output depends on the other {count - 1} in its batch"
    if guilty.name in SEQUENCE_LAYERS:
        return _sequence_layer(experiment.model, guilty, message, count)
    if guilty.name in RESHAPES and after.count(count) >= max(before.count(count), 1):
        cause = label_at(guilty.stack, f"reads {before} as {after}, and moves no element")
        return Finding(MIXES_SAMPLES, message, cause, "use `transpose` or `permute` to reorder dimensions")
    if guilty.name in NORMALISING:
        cause = label_at(guilty.stack, "normalises across the samples")
        return Finding(MIXES_SAMPLES, message, cause, "normalise another dimension, such as `dim=-1`")
    return None  # Graphs, contrastive losses and statistics of the batch mix on purpose.


def _sequence_layer(model: nn.Module, guilty: Operation, message: str, count: int) -> Finding:
    used = label_at(guilty.stack, f"gets {list(guilty.given[0])}, and takes the {count} samples for a sequence")
    kind = nn.MultiheadAttention if "multi_head" in guilty.name else nn.RNNBase
    layers = [each for each in model.modules() if isinstance(each, kind) and not each.batch_first]
    known = core.of_episode(Layers)
    made = [known.birth_of(next(each.parameters())).stack or known.latest_of_class.get(type(each)) for each in layers]
    sites = {stack[0] for stack in made if stack}
    if len(sites) != 1 or guilty.given[0][0] != count or "scaled" in guilty.name:
        return Finding(
            MIXES_SAMPLES, message, used, "give the layer its input in the order of dimensions that it expects"
        )
    site = sites.pop()
    call = source.call_at(site)
    is_direct = call is not None and hasattr(nn, source.called_name(call) or "")
    return Finding(
        MIXES_SAMPLES,
        message,
        cause=label(site, "expects the sequence first, and the batch second"),
        symptom=used,
        fix="build the layer with `batch_first=True`",
        edits=edits.with_keyword(site, call, "batch_first", "True") if call and is_direct else [],
    )


def _leaked(experiment: Experiment, text: Text) -> Finding | None:
    """Change the tokens from a position on. It is a prime, so that it splits blocks of any size."""
    length = text.tokens.size(text.time)
    starts = [each + 1 for each in text.scored if each and all((each + 1) % factor for factor in range(2, each))]
    if not starts:
        return None
    start, low, high = starts[-1], text.tokens.min(), text.tokens.max()
    changed = text.tokens.clone()
    future = changed.narrow(text.time, start, length - start)
    future.copy_(torch.where(future == high, low, high))
    changes, rows = experiment.changes(changed.clone), text.tokens.size(1 - text.time)

    def is_early(number: int) -> bool | None:
        shape, along = experiment.operations[number].shape, changes(number).along
        firsts = [min(indices) for size, indices in zip(shape, along, strict=False) if size in (length, length - 1)]
        has_time = len(firsts) > (rows in (length, length - 1))
        return max(firsts) < start if has_time else None if along else False

    positions = _changed_positions(experiment, text, changes)
    early = [each for each in text.scored if each < start and each in positions]
    if not early or (number := _first_to_blame(experiment, is_early)) is None:
        return None
    if any(_reads_a_code(each, changes) for each in experiment.operations):
        return None
    guilty = _mask_after(experiment.operations, number, length)
    return Finding(
        SEES_FUTURE,
        f"the model predicts the next token and can see it: other tokens from position {start} on "
        f"change {len(early)} of the {start} predictions before it",
        cause=label_at(guilty.stack, "lets later positions into earlier ones"),
        symptom=label_at(text.loss, "asks for the next token"),
        fix="let each position use only itself and those before it: check the mask, the padding and any pooling",
    )


def _reads_a_code(operation: Operation, changes: Callable[[int], Change]) -> bool:
    """Whether this is an autoencoder's decoder, which starts from or attends to a code of the whole text."""
    has_changed = [bool(changes(each).largest) for each in operation.operands]
    if operation.name == "multi_head_attention_forward":
        return len(set(operation.operands[:2])) > 1 and has_changed[1]
    is_cell = operation.name.removesuffix("_cell") in RECURRENT_LAYERS
    return is_cell and any(has_changed[1:]) and (operation.name in RECURRENT_LAYERS or not has_changed[0])


def _unshifted(experiment: Experiment, text: Text) -> Finding | None:
    """Find a causal model whose target at each position is the token that it is given there."""
    length, changed = text.tokens.size(text.time), text.tokens.clone()
    token, low, high = changed.select(text.time, length // 2), text.tokens.min(), text.tokens.max()
    token.copy_(torch.where(token == high, low, high))
    positions = _changed_positions(experiment, text, experiment.changes(changed.clone))
    if len(positions) < 2 or min(positions) != length // 2:
        return None
    return Finding(
        SEES_FUTURE,
        "the target at each position is the token that the model is given there, so it only learns to copy",
        cause=label_at(text.loss, "gets targets that are not shifted"),
        fix="feed it all tokens but the last, and take all but the first as targets",
    )


def _changed_positions(experiment: Experiment, text: Text, changes: Callable[[int], Change]) -> set[int]:
    length, rows = text.tokens.size(text.time), text.tokens.size(1 - text.time)
    output, along = experiment.operations[experiment.output].shape, changes(experiment.output).along
    steps = output[0] // rows
    if len(output) == 2 and steps in (length, length - 1) and along:
        return {index % steps if text.time else index // rows for index in along[0]}
    sizes = zip(output, along, strict=False)
    return max((each for size, each in sizes if size in (length, length - 1)), key=min, default=set())


def _mask_after(operations: list[Operation], number: int, length: int) -> Operation:
    """Attention's scores pair all positions, as they should. Blame the mask that follows, if there is one."""
    for operation in operations[number + 1 :][:8]:
        if operation.shape[-2:] != (length, length) or operations[number].shape[-2:] != (length, length):
            break
        if len(operation.given) > len(operation.operands) and any(
            each[-2:] == (length, length) for each in operation.given[1:]
        ):
            return operation
    return operations[number]


def _ignored(experiment: Experiment) -> Finding | None:
    """Confirm in training mode, since BatchNorm's first statistics can make any signal vanish in eval mode."""

    def other() -> Tensor:
        return experiment.input.flatten().roll(1 + experiment.input[0].numel()).view(experiment.input.shape)

    def flat() -> Tensor:
        """A model of sets ignores the order of its input."""
        return (changed := other()).fill_(changed.flatten()[0].item())

    if any(experiment.changes(each)(experiment.output).largest for each in (other, flat)):
        return None
    again = Experiment(experiment.model, experiment.arguments, experiment.input, experiment.autocast, is_training=True)
    again.start()
    changes, operations = again.changes(other), again.operations
    fed = [number for number, each in enumerate(operations) if any(changes(at).largest for at in each.operands)]
    if not again.output or changes(again.output).largest or not any(operations[each].weights for each in fed):
        return None
    count = len(experiment.input)
    for layer in (operations[each] for each in fed if operations[each].name == "multi_head_attention_forward"):
        if layer.given[0][0] == count != layer.given[0][1]:  # A class token that never meets the rest of its sample.
            return _sequence_layer(experiment.model, layer, "the model's output does not depend on its input", count)
    last = operations[max((each for each in fed if each <= again.output), default=0)]
    if not last.is_floating or not all(each.any() for each in last.weights[:1]):
        return None  # What starts at zero is for `zero_gradient` to judge.
    is_quantised = any(operations[each].name in QUANTISING for each in fed if each < again.output)
    if is_quantised or (last.name in GATES and len(experiment.arguments.tensors()) > 1):
        return None  # Young codebooks give all samples one code, and conditions are dropped at random.
    return Finding(
        IGNORES_INPUT,
        f"`{type(experiment.model).__name__}` returns the very same values for another input",
        cause=label_at(last.stack, f"`{last.name}` is the last call whose operands depend on the input"),
        fix="look at this call's dimension and size: a softmax or a norm over one element is a constant",
    )

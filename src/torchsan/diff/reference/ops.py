"""What the referee knows about each ATen operator. One that is not named here gets the general treatment."""

import functools
import re
from typing import Any

import torch

from torchsan.compat import dispatcher
from torchsan.compat.dispatcher import Operator
from torchsan.compat.internals import entry_of_overload, schema_of_overload

COMPUTES_NOTHING = re.compile(
    r".*_like|_?new_.*|_?empty.*|_?resize.*|set|set_data|is_.*|sym_.*|_local_scalar_dense|_unsafe_view|_?pin_memory"
    r"|record_stream|equal|allclose|_assert.*|_linalg_check_errors|_fused_sdp_choice|_use_cudnn.*|_nested_.*"
)
SEEN_THROUGH = ("_euclidean_dist", "linalg_matrix_exp", "linalg_pinv")
"""Formulas that lose digits by design. Each op in them is judged by itself."""
VIEWS_IN_PLACE = ("as_strided_", "detach_", "squeeze_", "unsqueeze_", "t_", "transpose_")
UNDECLARED_WRITES = dict.fromkeys(
    ("native_batch_norm", "cudnn_batch_norm", "batch_norm_update_stats"), ("running_mean", "running_var")
)


def _one_of(*patterns: str) -> "functools.cached_property[bool]":
    return functools.cached_property(lambda op: re.fullmatch("|".join(patterns), op.stem) is not None)


class Op(Operator):
    is_accurate = _one_of(
        r"mul|div|neg|abs|sqrt|rsqrt|reciprocal|pow|exp|clamp(_m..)?|m..imum|relu|leaky_relu|threshold(_backward)?",
        r"where|masked_fill|copy|_to_copy|clone|cat|stack|fill|zero|sgn|sign|lift_fresh",
    )
    """Every honest kernel is accurate relative to each element of the result."""
    adds_to_first = _one_of(r"add|r?sub|addcmul|addcdiv|lerp")
    """Accurate relative to the result and the first operand, which may cancel."""
    sums_first = _one_of(r"sum|convolution_backward")
    """The op's last result is a sum of the first operand's elements, which may cancel."""
    sums_in_tree = _one_of(
        r"sum|nansum|mean|(mse|l1|smooth_l1|huber|soft_margin)_loss|binary_cross_entropy(_with_logits)?"
    )
    """The op's kernels add pairwise, so that the error of a long sum grows slowly."""
    is_matmul = _one_of(r"(add|badd)?b?mm|_addmm_activation|(add)?mv|.*_attention.*|_transformer_encoder.*")
    is_convolution = _one_of(r".*conv(olution|_tbc|[23]d).*|.*_rnn.*")
    works_near_one = _one_of(r".*(loss|entropy|log_softmax|logsumexp|logcumsumexp|log_sigmoid|rnn|lstm|gru|glu).*")
    overwrites_first = _one_of(
        r"copy|fill|zero|uniform|normal|bernoulli|random|exponential|cauchy|geometric|log_normal"
    )
    squares = _one_of(r".*(norm|var|std|dist).*")
    """The op's terms may overflow or underflow where its result would not."""
    standardises = _one_of(r"(native|cudnn|_native)_(batch|layer|group)_norm(_legit)?")
    """The op returns a mean and a reciprocal deviation, after its output."""
    factorises = _one_of(r"_?linalg_(?!vector_norm|cross).*|cholesky.*|triangular_solve|ormqr")
    """The op is accurate relative to the whole matrix, and not to each element."""
    selects = _one_of(r"index|index_select|embedding|gather|take")
    scatters = _one_of(r"(_unsafe_|_)?index_put(_impl)?|index_copy|scatter|put")
    returns_scratch = _one_of(
        r"_embedding_bag(_forward_only)?|_ctc_loss|log_sigmoid_forward|nll_loss(2d)?_forward|_thnn_fused.*"
    )
    """Only the first result is defined."""
    has_many_answers = _one_of(
        r".*(svd|eig|eigh|eigvals|lstsq|_lu|lu_factor|ldl_factor|geqrf).*|nan_to_num|nextafter|as_strided.*",
        r"max_unpool.*|.*quantize.*|_amp_.*",
    )
    """Honest kernels choose among several right answers, or the answer depends on the dtype or the memory layout."""
    trusts_shapes = _one_of(
        r".*(embedding_bag|rnn|lstm|gru|attention|ctc|unpool|segment|grid_sampler|transformer|fused).*"
    )
    """The op's kernel may crash if the arguments do not fit together."""

    @functools.cached_property
    def stem(self) -> str:
        """`add` for `add`, `add_` and `_foreach_add_`."""
        return self.packet.removeprefix("_foreach_").removesuffix("_")

    @functools.cached_property
    def names(self) -> list[str]:
        return [argument.name for argument in self.arguments]

    @functools.cached_property
    def returns(self) -> list[str]:
        return [str(value.type) for value in schema_of_overload(self._op).returns]

    @functools.cached_property
    def written(self) -> tuple[str, ...]:
        declared = (argument.name for argument in self.arguments if argument.alias_info and argument.is_write)
        return *declared, *UNDECLARED_WRITES.get(self.packet, ())

    @functools.cached_property
    def unread(self) -> set[str]:
        """Arguments that are only written to, and may hold anything before."""
        outs = {argument.name for argument in self.arguments if argument.is_out}
        return outs | ({"self"} & set(self.written) if self.overwrites_first else set())

    @functools.cached_property
    def draws(self) -> bool:
        """Whether the op is a random draw. Attention and RNNs are not, though their dropout gets them tagged so."""
        return "generator" in self.names or (self.is_random and not (self.is_matmul or self.is_convolution))

    @functools.cached_property
    def is_elementwise(self) -> bool:
        """Whether each element has its own tolerance. For other ops, the largest element sets the scale of all."""
        return self.is_accurate or self.adds_to_first

    @functools.cached_property
    def is_pointwise(self) -> bool:
        return torch.Tag.pointwise in self._op.tags or self.is_elementwise

    def run(self, values: dict[str, Any]) -> Any:
        """Call the op from the top of the dispatcher, with each argument given by name."""
        return entry_of_overload(self._op)(**values)

    def call(self, values: dict[str, Any]) -> Any:
        """Call the op as `run` does, in a form that `torch.compile` can trace."""
        return self._op(**values)

    def has_number_for_tensor(self, values: dict[str, Any]) -> bool:
        """Whether a Python number is given in a tensor's place, as in `x + 1`."""
        tensors = (argument.name for argument in self.arguments if str(argument.type) == "Tensor")
        return any(type(values.get(name)) in (int, float, bool, complex) for name in tensors)


@functools.cache
def computes(name: str) -> bool:
    """Whether the op computes values itself. Views do not, and factories and composite ops call others that do."""
    namespace, _, overload = name.partition("::")
    packet = overload.partition(".")[0]
    if (
        namespace != "aten"
        or packet in VIEWS_IN_PLACE + SEEN_THROUGH
        or COMPUTES_NOTHING.fullmatch(packet.removesuffix("_"))
    ):
        return False
    if dispatcher.has_kernel(name, "CompositeImplicitAutograd") and not dispatcher.has_kernel(name, "CPU"):
        return False
    schema = dispatcher.schema_of(name)
    if any(value.alias_info and not value.alias_info.is_write for value in schema.returns):
        return packet == "lift_fresh"  # The only operator that sees a tensor built from Python or NumPy data.
    return any("Tensor" in str(argument.type) for argument in schema.arguments)

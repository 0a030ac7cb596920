"""Float64 evaluations of the fused ops that have no float64 kernel on the CPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsan.compat.interception import with_autograd

Values = dict[str, Any]
Results = list[Tensor | None]


def _gradients(
    forward: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], incoming: Sequence[Tensor | None]
) -> Results:
    with with_autograd():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        pairs = [pair for pair in zip(forward(*leaves), incoming, strict=True) if pair[1] is not None]
        outputs, gradients = zip(*pairs, strict=True)
        return list(torch.autograd.grad(outputs, leaves, gradients, allow_unused=True))


def _lstm_layer(call: Values, inputs: Tensor, *rest: Tensor) -> list[Tensor]:
    input_weight, hidden_weight, input_bias, hidden_bias, hidden, cell = rest
    projected = F.linear(inputs, input_weight, input_bias + hidden_bias if call["has_biases"] else None).unbind()
    outputs = []
    for gates in projected[:: -1 if call["reverse"] else 1]:
        admit, keep, candidate, emit = (gates + F.linear(hidden, hidden_weight)).chunk(4, dim=-1)
        cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        hidden = emit.sigmoid() * cell.tanh()
        outputs.append(hidden)
    return [torch.stack(outputs[:: -1 if call["reverse"] else 1]), hidden, cell]


def _lstm(call: Values) -> Results:
    return [*_lstm_layer(call, *list(call.values())[:7])]


def _lstm_backward(call: Values) -> Results:
    incoming = call["grad_output"], call["grad_hy"], call["grad_cy"]
    return _gradients(functools.partial(_lstm_layer, call), list(call.values())[:7], incoming)


def _attend(call: Values, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    if call.get("dropout_p"):
        raise NotImplementedError("the kernel draws its own dropout mask")
    options = {"is_causal": call.get("is_causal", False), "scale": call.get("scale")}
    is_grouped = query.shape[1] != key.shape[1]
    return [F.scaled_dot_product_attention(query, key, value, call.get("attn_bias"), enable_gqa=is_grouped, **options)]


def _attention(call: Values) -> Results:
    return [*_attend(call, call["query"], call["key"], call["value"])]


def _attention_backward(call: Values) -> Results:
    incoming, *inputs = list(call.values())[:4]
    return _gradients(functools.partial(_attend, call), inputs, [incoming])


def _batch_norm(call: Values) -> Results:
    running = [None if call[name] is None else call[name].clone() for name in ("running_mean", "running_var")]
    options = call["training"], call["exponential_average_factor"], call["epsilon"]
    output = F.batch_norm(call["input"], running[0], running[1], call["weight"], call["bias"], *options)
    variance, mean = torch.var_mean(call["input"].transpose(0, 1).flatten(1), dim=1, correction=0)
    saved = [mean, (variance + call["epsilon"]).rsqrt()] if call["training"] else [None, None]
    return [*(statistic for statistic in running if statistic is not None), output, *saved]


def _batch_norm_backward(call: Values) -> Results:
    def normalise(inputs: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
        return [F.batch_norm(inputs, None, None, weight, bias, training=True, eps=call["epsilon"])]

    return _gradients(normalise, [call["input"], call["weight"], call["weight"]], [call["grad_output"]])


FLOAT64_KERNELS: dict[str, Callable[[Values], Results]] = {
    "mkldnn_rnn_layer": _lstm,
    "mkldnn_rnn_layer_backward": _lstm_backward,
    "cudnn_batch_norm": _batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    **{
        f"_scaled_dot_product_{kernel}_attention{suffix}": twin
        for kernel in ("flash", "efficient", "cudnn")
        for suffix, twin in (("", _attention), ("_backward", _attention_backward))
    },
}

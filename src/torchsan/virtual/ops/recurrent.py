"""What cuDNN demands of RNNs, and the CPU does not."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.cuda.rnn_modes import eval_of_running_rnn
from torchsan.probe.events.faults import RnnBackwardInEval, RnnDoubleBackward, StridedRnnState, refuse
from torchsan.probe.tensors.origins import ANYWHERE
from torchsan.probe.values import tensors_among
from torchsan.virtual.operands import OperatorCall
from torchsan.virtual.ops.mixing import place_of, refuse_mix

OPERATORS = [f"{cell}.{form}" for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")]
CUDNN_DTYPES = (torch.float16, torch.float32, torch.float64)
IN_EVAL = "cudnn RNN backward can only be called in training mode"
TWICE = (
    "the derivative for '_cudnn_rnn_backward' is not implemented. Double backwards is not supported for CuDNN RNNs due "
    "to limitations in the CuDNN API. To run double backwards, please disable the CuDNN backend temporarily while "
    "running the forward pass of your RNN."
)


def as_on_cuda(run: Callable[[OperatorCall], Any], call: OperatorCall) -> Any:
    _check_devices(call)
    sequence = call.args[0]
    # Autocast has yet to choose the dtype, and will then call again.
    is_final = sequence.is_cuda and not torch.is_autocast_enabled("cuda")
    if not (is_final and torch.backends.cudnn.enabled and sequence.dtype in CUDNN_DTYPES and sequence.numel()):
        return run(call)
    given = call.arguments()
    for name, state in zip(("hx", "cx"), tensors_among((given["hx"],)), strict=False):
        if not state.is_contiguous():
            refuse(StridedRnnState(RuntimeError(f"rnn: {name} is not contiguous"), state))
    if not torch.is_grad_enabled():
        return run(call)
    forward, watched = user_stack(), (sequence, given["params"][0])
    result = run(call.with_tensors(lambda t: _once_differentiable(t, forward) if any(t is w for w in watched) else t))
    if not given["train"]:
        hook = functools.partial(_refuse_in_eval, forward, eval_of_running_rnn())
        for output in result:
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(hook)
    return result


def _check_devices(call: OperatorCall) -> None:
    sequence = call.args[0]
    for operand in call.operands():
        places = {place_of(sequence), place_of(operand.tensor)}
        if operand.name in ("hx", "params") and len(places) > 1 and ANYWHERE not in places:
            kind = "hidden" if operand.name == "hx" else "parameter"
            message = (
                f"Input and {kind} tensors are not at the same device, found input tensor at {sequence.device} and "
                f"{kind} tensor at {operand.tensor.device}"
            )
            refuse_mix(message, call.operator.packet, [sequence, operand.tensor])


def _refuse_in_eval(forward: Stack, set_to_eval: Stack, gradients: Any) -> None:
    refuse(RnnBackwardInEval(RuntimeError(IN_EVAL), forward, set_to_eval))


def _once_differentiable(operand: Tensor, forward: Stack) -> Tensor:
    """Return an alias whose gradient comes from the RNN alone, and refuses to be differentiated in turn."""

    def on_gradient(gradient: Tensor | None) -> None:
        if gradient is not None and gradient.grad_fn is not None:
            gradient.grad_fn.register_prehook(lambda _: refuse(RnnDoubleBackward(NotImplementedError(TWICE), forward)))

    if not operand.requires_grad:
        return operand
    alias = operand.view_as(operand)
    alias.register_hook(on_gradient)
    return alias

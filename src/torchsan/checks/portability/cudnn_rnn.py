"""What cuDNN's RNNs refuse."""

from torchsan.checks.check import on
from torchsan.checks.labels import finding, label_at, labels, name_of
from torchsan.findings import Finding
from torchsan.findings.rules.portability import RNN_BACKWARD_IN_EVAL, RNN_DOUBLE_BACKWARD, RNN_STRIDED_STATE
from torchsan.probe.events.faults import RnnBackwardInEval, RnnDoubleBackward, StridedRnnState

WITHOUT_CUDNN = "run the RNN's forward inside `with torch.backends.cudnn.flags(enabled=False):`"


@on(RnnBackwardInEval)
def backward_in_eval(fault: RnnBackwardInEval) -> Finding:
    set_to_eval = label_at(fault.set_to_eval, "puts the RNN into eval mode")
    forward = label_at(fault.forward, "runs in eval mode, where cuDNN keeps nothing for a backward pass")
    return finding(
        RNN_BACKWARD_IN_EVAL,
        fault.scene,
        "gradients flow through an RNN that ran in eval mode",
        cause=set_to_eval or forward,
        trail=labels(set_to_eval and forward),
        symptom="cuDNN refuses the backward pass",
        fix=f"call `train()` again before this forward pass; if eval mode is meant, {WITHOUT_CUDNN}",
    )


@on(RnnDoubleBackward)
def double_backward(fault: RnnDoubleBackward) -> Finding:
    return finding(
        RNN_DOUBLE_BACKWARD,
        fault.scene,
        "the gradient of an RNN is differentiated again",
        cause=label_at(fault.forward, "runs on cuDNN, which has no second derivative"),
        symptom="needs the second derivative",
        fix=WITHOUT_CUDNN,
    )


@on(StridedRnnState)
def strided_state(fault: StridedRnnState) -> Finding:
    name = "it" if fault.state is None else name_of(fault.state, fault.scene)
    return finding(
        RNN_STRIDED_STATE,
        fault.scene,
        "an RNN's initial state is not contiguous",
        cause=None,
        symptom=f"cuDNN refuses {name}",
        fix="call `.contiguous()` on the state after slicing, expanding or transposing it",
    )

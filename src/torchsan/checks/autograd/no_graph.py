"""The loss does not require a gradient."""

import ast

from torchsan.checks.autograd.cuts import FROZEN, INFERENCE, NO_GRAD, Cuts, facts
from torchsan.checks.autograd.graph import outputs_of
from torchsan.checks.check import on
from torchsan.checks.labels import finding, label_at, label_node, labels
from torchsan.findings import Finding
from torchsan.findings.rules.autograd import NO_GRAPH
from torchsan.probe import core
from torchsan.probe.code import source
from torchsan.probe.code.frames import Site, Stack
from torchsan.probe.events.faults import Failure

NO_GRAD_FN = "does not require grad and does not have a grad_fn"


@on(Failure)
def no_graph(failure: Failure) -> Finding | None:
    if NO_GRAD_FN not in str(failure.error):
        return None
    cuts = (facts(output).cut for output in outputs_of(failure) if not output.requires_grad)
    cut = next(filter(None, cuts), None) or core.of_episode(Cuts).latest_read
    cause, trail, reason = None, [], "nothing that it is computed from requires a gradient"
    fix = "compute the loss from trainable weights, with differentiable operations and with gradients on"
    if cut and cut.how in (NO_GRAD, INFERENCE):
        switch, text = switch_around(cut.stack), "switches gradients off"
        cause = label_node(switch[0].file, switch[1], text) if switch else label_at(cut.switched_off, text)
        trail = labels(label_at(cut.stack, "records no graph"))
        reason, fix = "it is computed with gradients off", "take the forward pass and the loss out of that mode"
    elif cut and cut.how == FROZEN:
        cause = label_at(cut.stack, "freezes them")
        reason, fix = "all the weights that it depends on are frozen", "unfreeze the weights that are to be trained"
    elif cut:
        cause = label_at(cut.stack, "the result has no graph")
        reason = f"`{cut.how.strip('_')}` cuts it off from the weights"
        fix = "keep to tensors and differentiable operations from the model to the loss"
    message = f"the loss has no graph, because {reason}"
    return finding(
        NO_GRAPH, failure.scene, message, cause=cause, trail=trail, symptom="has nothing to go through", fix=fix
    )


def switch_around(stack: Stack) -> tuple[Site, ast.Call | ast.Attribute] | None:
    """Return the innermost `with` item or decorator along a stack that is one of torch's switches of gradients."""
    for site in stack:
        for node in source.nodes_around(site):
            for each in getattr(node, "decorator_list", [item.context_expr for item in getattr(node, "items", ())]):
                if getattr(getattr(each, "func", each), "attr", None) in (NO_GRAD, INFERENCE, "set_grad_enabled"):
                    return site, each
    return None

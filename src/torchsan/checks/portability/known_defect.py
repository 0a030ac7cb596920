"""A call meets the condition of a defect that is known upstream. No wrong result has been observed."""

import torch

from torchsan.checks.check import on
from torchsan.checks.labels import finding
from torchsan.findings import Finding, remedies
from torchsan.findings.rules.portability import KNOWN_KERNEL_DEFECT
from torchsan.probe.cuda.defects import DefectExposed

REMEDIES = {"multilabel_margin_loss": remedies.MULTILABEL_MARGIN_LOSS}


@on(DefectExposed)
def known_defect(exposed: DefectExposed) -> Finding:
    defect = exposed.defect
    status = f"gone in {defect.fixed_in}, and this is {torch.__version__}" if defect.fixed_in else "no release fixes it"
    return finding(
        KNOWN_KERNEL_DEFECT,
        exposed.scene,
        f"this call of `{defect.name}` is exposed to a known defect on CUDA: {defect.effect}",
        cause=None,
        symptom=defect.condition,
        notes=[f"reported upstream as {defect.link}; {status}", "torchsan saw the condition, not a wrong result"],
        fix=defect.workaround,
        remedy=REMEDIES.get(defect.name),
    )

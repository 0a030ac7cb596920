"""A notebook's cells run from files that do not exist. A report calls them as the notebook does."""

import sys
from dataclasses import replace

from torchsan.findings import Finding, Label, Verdict


def with_cell_names(verdict: Verdict) -> Verdict:
    return replace(
        verdict,
        findings=list(map(_finding, verdict.findings)),
        suppressed=list(map(_finding, verdict.suppressed)),
        problems=[replace(problem, where=problem.where and _label(problem.where)) for problem in verdict.problems],
    )


def _finding(finding: Finding) -> Finding:
    cause, symptom = (label and _label(label) for label in (finding.cause, finding.symptom))
    return replace(finding, cause=cause, symptom=symptom, trail=list(map(_label, finding.trail)))


def _label(label: Label) -> Label:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    name = shell.compile.format_code_name(label.file) if shell else None
    return replace(label, file=" ".join(name)) if name else label

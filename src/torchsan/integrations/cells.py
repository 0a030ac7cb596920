"""Name a notebook's cells in a report as the notebook does, and not by the made-up files that they run from."""

import linecache
import os
import re
import sys
from dataclasses import replace

from torchsan.findings import Finding, Label, Verdict


def with_cell_names(verdict: Verdict) -> Verdict:
    if not (names := _cell_names()):
        return verdict
    # Notes give a file by its base name.
    names |= {os.path.basename(file): name for file, name in names.items()}
    mention = re.compile("|".join(map(re.escape, names)))

    def text(words: str) -> str:
        return mention.sub(lambda match: names[match[0]], words)

    def label(mark: Label) -> Label:
        return replace(mark, file=names.get(mark.file, mark.file))

    def finding(found: Finding) -> Finding:
        return replace(
            found,
            message=text(found.message),
            notes=list(map(text, found.notes)),
            cause=found.cause and label(found.cause),
            symptom=found.symptom and label(found.symptom),
            trail=list(map(label, found.trail)),
        )

    return replace(
        verdict,
        findings=list(map(finding, verdict.findings)),
        suppressed=list(map(finding, verdict.suppressed)),
        problems=[replace(problem, where=problem.where and label(problem.where)) for problem in verdict.problems],
    )


def _cell_names() -> dict[str, str]:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    named = ((file, shell.compile.format_code_name(file)) for file in list(linecache.cache)) if shell else ()
    return {file: " ".join(name) for file, name in named if name}

"""Set aside the findings that the user suppresses: by `# torchsan: ignore[rule]`, or in the settings."""

import contextlib
import difflib
import io
import re
import tokenize
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from torchsan.findings.finding import Finding
from torchsan.findings.rules import CATALOGUE
from torchsan.findings.verdict import Verdict

COMMENT = re.compile(r"#\s*torchsan:\s*ignore\b\s*(?:\[([^\]]*)\])?")


def suppress(verdict: Verdict, ignored: Collection[str]) -> Verdict:
    """Move findings to `suppressed` if a comment or `ignored` names their rule or family."""
    kept = [_with_typos_noted(finding) for finding in verdict.findings if not is_suppressed(finding, ignored)]
    dropped = [finding for finding in verdict.findings if is_suppressed(finding, ignored)]
    return replace(verdict, findings=kept, suppressed=[*verdict.suppressed, *dropped])


def is_suppressed(finding: Finding, ignored: Collection[str]) -> bool:
    return not {finding.rule.id, finding.rule.family}.isdisjoint([*ignored, *_named_beside(finding)])


def ignore_comments(source: str) -> Iterator[tuple[int, str]]:
    """Yield each name in an ignore comment, with its line. The source may be one line of a longer statement."""
    if "torchsan:" in source:
        with contextlib.suppress(tokenize.TokenError, SyntaxError, ValueError):
            for token in tokenize.generate_tokens(io.StringIO(source).readline):
                if token.type == tokenize.COMMENT and (comment := COMMENT.search(token.string)):
                    yield from ((token.start[0], name.strip()) for name in (comment[1] or "").split(","))


def what_is_wrong_with(name: str) -> str | None:
    """Say why a name is neither a rule's nor a family's, or return None if it is one."""
    known = [*CATALOGUE, *dict.fromkeys(rule.family for rule in CATALOGUE.values())]
    if name in known:
        return None
    if not name:
        return "name the rule, as in `ignore[device/mixed-operands]`"
    in_full = [rule for rule in CATALOGUE if rule.endswith(f"/{name}")]
    return f"there is no rule {name!r}; {nearest(name, in_full or known)}"


def nearest(name: str, known: Iterable[str]) -> str:
    return f"did you mean `{difflib.get_close_matches(name, known, n=1, cutoff=0)[0]}`?"


def _named_beside(finding: Finding) -> list[str]:
    return [name for label in (finding.cause, finding.symptom) if label for _, name in ignore_comments(label.source)]


def _with_typos_noted(finding: Finding) -> Finding:
    typos = [f"the comment suppresses nothing: {t}" for t in map(what_is_wrong_with, _named_beside(finding)) if t]
    return replace(finding, notes=list(dict.fromkeys([*finding.notes, *typos])))

"""The rule catalogue as text: for `torchsan explain`, and as the manual's page."""

import textwrap
from collections.abc import Iterable, Iterator
from itertools import groupby

from torchsan.findings import Rule, Severity
from torchsan.findings.rules import CATALOGUE

WIDTH = 100


def rule_list(rules: Iterable[Rule]) -> str:
    return "\n".join(f"{rule.id:39} {rule.title}" for rule in rules)


def explanation(rule: Rule) -> str:
    return "\n\n".join([f"{rule.id}: {rule.title}", *_paragraphs(rule)])


def rules_page(rules: Iterable[Rule]) -> str:
    parts = [
        "# Rules",
        "Generated from the rule catalogue by `make docs`. `torchsan explain RULE` prints the same text.",
    ]
    for family, members in groupby(rules, key=lambda rule: rule.family):
        parts.append(f"## Family `{family}`")
        for rule in members:
            parts += [f"### `{rule.id}`", f"{rule.title}.", *_paragraphs(rule)]
    return "\n\n".join(parts) + "\n"


def _paragraphs(rule: Rule) -> Iterator[str]:
    yield textwrap.fill(rule.why, WIDTH, break_on_hyphens=False)
    is_raised_or_silent = rule.severity == Severity.WARNING
    yield f"Severity: {'error where it raises, else warning' if is_raised_or_silent else rule.severity}."
    for heading, code in ("Instead of:", rule.wrong), ("write:", rule.right):
        yield heading
        yield textwrap.indent(code, "    ")


if __name__ == "__main__":
    print(rules_page(CATALOGUE.values()), end="")

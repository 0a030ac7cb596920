"""Read a stored finding. Apart from `Finding`, because a watched process must not import the decoder."""

from typing import Any

from torchsan.findings.edit import migrate_edit
from torchsan.findings.finding import Finding
from torchsan.findings.rule import Rule, Severity
from torchsan.findings.rules import CATALOGUE
from torchsan.stored.typed_json import parse


def read_finding(record: dict[str, Any]) -> Finding:
    """Undo `Finding.to_record`. A rule that this version lacks keeps its id and its severity."""
    name, why = parse(str, record["rule"]), "Another version of torchsan has this rule."
    rule = CATALOGUE.get(name) or Rule(name, Severity(record.get("severity", "warning")), name, why, "", "")
    return parse(Finding, {**migrate_edit(record), "rule": rule})

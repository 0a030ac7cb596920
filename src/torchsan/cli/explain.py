"""Explain a rule, or list them all."""

import argparse

from torchsan.cli.usage import unknown


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rule", metavar="RULE", nargs="?", help="such as device/mixed-operands")


def execute(arguments: argparse.Namespace) -> int:
    from torchsan.findings.rules import CATALOGUE
    from torchsan.report.explanation import explanation, rule_list

    if arguments.rule is None:
        print(rule_list(CATALOGUE.values()))
    elif arguments.rule in CATALOGUE:
        print(explanation(CATALOGUE[arguments.rule]))
    else:
        raise unknown("rule", arguments.rule, CATALOGUE, "torchsan explain")
    return 0

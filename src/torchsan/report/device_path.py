"""A tensor's path across devices, as a finding's labels tell it."""

import re
from typing import NamedTuple

from torchsan.findings import Finding, Label
from torchsan.report.wording import marked_labels

DEVICE = re.compile(r"\bcuda:\d+|\bcpu\b")
COPY = re.compile(rf"from (?:the )?({DEVICE.pattern}) to (?:the )?({DEVICE.pattern})")
CODE = re.compile(r"`[^`]*`")
CLASH = "✕"


class Stop(NamedTuple):
    label: Label
    devices: dict[str, str]
    """The devices that take part at this line, each with a sign or none."""


def path_of(finding: Finding) -> list[Stop]:
    """List the lines at which the finding follows a tensor across devices, or none if it does not."""
    stops = [Stop(label, _devices(CODE.sub("", label.text))) for label in marked_labels(finding)]
    if len(stops) < 2 or len({device for stop in stops for device in stop.devices}) < 2:
        return []
    if finding.raises and stops[-1].label == finding.symptom:
        met = stops[-1].devices if len(stops[-1].devices) > 1 else {**stops[0].devices, **stops[-1].devices}
        stops[-1] = Stop(stops[-1].label, dict.fromkeys(met, CLASH))
    return stops


def _devices(text: str) -> dict[str, str]:
    if copy := COPY.search(text):
        source, target = copy.groups()
        return {source: "←" if target < source else "→", target: ""}
    return dict.fromkeys(DEVICE.findall(text), "")

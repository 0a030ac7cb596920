"""The verdict on a replayed capsule."""

from torchsan.config.sides import SideSettings
from torchsan.diff.compare.wrong_results import evidence, times, whose_values
from torchsan.findings import Divergence, Finding, Verdict
from torchsan.findings.rules import divergence
from torchsan.recordings import Capsule, Replayed


def add_outcome(verdict: Verdict, folder: str, capsule: Capsule, settings: SideSettings, replayed: Replayed) -> None:
    op = capsule.op.partition(".")[0]
    caveats = ["virtual GPUs compute on the CPU, so this says nothing about a GPU's arithmetic"] * bool(
        settings.virtual_gpus
    )
    if replayed.miss is None:
        outcome = f"`{op}` is right to rounding under {settings}, in {replayed.attempts:,} attempts"
        verdict.headline = "; ".join([outcome, *caveats])
        return
    attempt = [f"it was right in the {replayed.attempts - 1:,} attempts before"] * (replayed.attempts > 1)
    values = whose_values(capsule.own_values)
    verdict.findings = [
        Finding(
            divergence.WRONG_RESULT,
            f"`{op}` is wrong under {settings}, by {times(replayed.miss.share)} what rounding explains",
            None,
            f"attach the capsule, whose reproduce.py needs no torchsan, to a bug report; {values}",
            notes=[evidence(replayed.miss), *attempt, *caveats],
            step=capsule.step,
            divergence=Divergence(op, capsule.phase.value, None, folder),
        )
    ]

"""Run the op in a capsule, in a process of its own."""

import os
import pickle
import sys
import tempfile
from pathlib import Path

from torchsan.config.errors import UsageError
from torchsan.config.sides import parse_settings
from torchsan.config.user_options import Options
from torchsan.diff.compare.replays import add_outcome
from torchsan.findings import Verdict
from torchsan.recordings import Order, Replayed
from torchsan.recordings.reading import read_capsule
from torchsan.stored.typed_json import read_record
from torchsan.supervisor.command import supervise
from torchsan.supervisor.sides.record import Say
from torchsan.supervisor.sides.spec import NoGpu, spec_under
from torchsan.supervisor.spec import RunSpec

# Isolated from the working directory, which may be the capsule.
REPLAYER = (sys.executable, "-P", "-c", "from torchsan.diff.replay import main; main()")


def replay(folder: str, words: list[str], preload: str, say: Say) -> Verdict:
    """Replay the capsule under those settings, or its own. The script `preload`, if any, runs first."""
    capsule = read_capsule(folder)
    settings = parse_settings(words or capsule.settings)
    with tempfile.TemporaryDirectory() as scratch:
        question, answer = os.path.join(scratch, "question"), os.path.join(scratch, "answer")
        command, order = (*REPLAYER, question, answer, preload), Order(list(settings.words))
        try:
            spec = spec_under(RunSpec(command, Options(), recording=order.encode(), outputs=(scratch,)), settings)
        except NoGpu as error:
            return error.verdict("replay on a machine with a GPU, or add --with cpu")
        say(f"replaying aten::{capsule.op}, from torch {capsule.torch}, under {settings}")
        Path(question).write_bytes(pickle.dumps((folder, capsule, settings)))
        verdict = supervise(spec)
        verdict.files, verdict.coverage, verdict.run_dir = [], None, None
        if not (verdict.has_failed or verdict.problems or verdict.interrupted_by):
            replayed = read_record(Replayed, answer)
            if replayed.refusal:
                raise UsageError(replayed.refusal)
            add_outcome(verdict, folder, capsule, settings, replayed)
    return verdict

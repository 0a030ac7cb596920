"""Recordings and capsules may be damaged, or come from anyone. Each is read, or refused with a reason."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest
from harness import write_script
from hypothesis import given, settings
from hypothesis import strategies as st
from recorded import SEEDED, compare, planted, record, replayed

from torchsan.cli import main
from torchsan.recordings.reading import Recording, read_capsule
from torchsan.recordings.records import encode_record
from torchsan.stored.files import Unreadable

STORED = Path(__file__).parents[1] / "stored" / "recording-format-1"
EARLIER = Path(__file__).with_name("earlier_release")
"""What commit 6282904 wrote for `torchsan diff --b env.FAULTY=1 --out . train.py`, with the paths shortened."""
PROGRAM = """
    weight = torch.randn(6, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for step in range(2):
        weight.tanh().sum().backward()
        optimizer.step()
"""
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 1 << 70) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["tensor", "torch"]), inner),
    max_leaves=3,
)


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(STORED, tmp_path / "copy"))


def compared(folder, *options):
    return main(["compare", *options, str(folder / "a"), str(folder / "b")])


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def only(folder, pattern):
    (path,) = folder.glob(pattern)
    return path


def test_stored_recordings_and_capsule_of_format_1_are_read(tmp_path):
    assert compared(STORED, "--json", str(tmp_path / "report.json")) == 1
    (finding,) = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert [finding[key] for key in ("op", "phase", "step", "wrong_side")] == ["tanh", "forward", 0, "b"]
    assert replayed(finding["capsule"], "cpu").miss is None


def holds(now, stored):
    """Whether all that was stored is still there. Fields may have been added, at the end of an array too."""
    if isinstance(stored, dict):
        return all(holds(now[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(now) >= len(stored) and all(map(holds, now, stored))
    return now == stored


def test_what_the_earlier_release_wrote_is_read_whole():
    folder = EARLIER / "b"
    recording, capsule = Recording(str(folder)), only(folder, "capsule-*")
    (process,) = recording.processes
    for records, path in (
        ([recording.manifest], folder / "recording.json"),
        ([process.summary], only(folder, "*.summary.json")),
        (list(process.steps()), only(folder, "*.calls.jsonl")),
        ([read_capsule(str(capsule))], capsule / "capsule.json"),
    ):
        for record_, line in zip(records, path.read_text().splitlines(), strict=True):
            assert holds(json.loads(encode_record(record_)), json.loads(line))
    (finding,) = compare(EARLIER / "a", folder).findings
    assert (finding.divergence.op, finding.cause.line, finding.divergence.capsule) == ("tanh", 14, str(capsule))
    assert "is 0.6326066, and float64 gives 0.6263431" in finding.notes[0]
    assert replayed(str(capsule), "cpu").miss is None
    with planted("tanh", lambda exact, x: exact(x) * 1.01):
        assert replayed(str(capsule), "cpu").miss


def test_recording_of_the_earlier_release_is_compared_with_a_new_one(tmp_path):
    verdict = compare(EARLIER / "a", record(tmp_path / "fp64", EARLIER / "train.py", "fp64"))
    assert (verdict.findings, verdict.problems, verdict.steps) == ([], [], 3)
    assert "agree" not in verdict.headline and "record it again" in verdict.headline


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def swap_for_link(path):
    path.symlink_to(path.rename(path.parents[1] / "elsewhere"))


REFUSALS = {
    "truncated": lambda b: truncate(only(b, "*.jsonl")),
    "damaged or truncated": lambda b: truncate(b / "recording.json"),
    "has changed": lambda b: (path := only(b, "*.summary.json")).write_bytes(path.read_bytes().replace(b"1", b"2")),
    "did not finish": lambda b: (b / "recording.json").unlink(),
    "a newer torchsan wrote it": lambda b: edit(b / "recording.json", format=2, files=None),
    "was edited between the two": lambda b: edit(b / "recording.json", scripts={"train.py": "0"}),
    "one ran train.py and the other": lambda b: edit(b / "recording.json", scripts={"other.py": "0"}),
    "is a symbolic link": lambda b: swap_for_link(only(b, "*.jsonl")),
    "'../a/recording.json' is not": lambda b: edit(b / "recording.json", files={"../a/recording.json": [1, ""]}),
    "no such directory": shutil.rmtree,
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_unfit_recording_is_refused_with_the_reason(copy, capsys, reason):
    REFUSALS[reason](copy / "b")
    assert compared(copy) == 2
    assert reason in capsys.readouterr().err


def test_recordings_of_different_programs_are_refused(tmp_path, capsys):
    record(tmp_path / "a", write_script(tmp_path, PROGRAM, prelude=SEEDED))
    record(tmp_path / "b", write_script(tmp_path, "torch.ones(2) + 1", "other.py"))
    assert compared(tmp_path) == 2
    assert "no line of code in common" in capsys.readouterr().err


def mutated(text, data):
    """The first JSON value of the text, with one of its parts replaced."""
    first, _, rest = text.partition("\n")
    root = holder = [json.loads(first)]
    key = 0
    while isinstance(holder[key], list | dict) and holder[key] and (holder is root or data.draw(st.integers(0, 5))):
        holder = holder[key]
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
    holder[key] = data.draw(JSON_VALUES)
    return f"{json.dumps(root[0])}\n{rest}"


@settings(max_examples=80)
@given(st.sampled_from(["recording.json", "*.summary.json", "*.jsonl"]), st.data())
def test_corrupted_recording_is_compared_or_refused(tmp_path_factory, pattern, data):
    copy = Path(shutil.copytree(STORED, tmp_path_factory.mktemp("corrupted") / "copy"))
    manifest, path = Recording(str(copy / "b")).manifest, only(copy / "b", pattern)
    path.write_text(mutated(path.read_text(), data))
    if pattern != "recording.json":  # Whoever corrupts a file on purpose can mend its checksum, too.
        (copy / "b" / "recording.json").unlink()
        manifest.seal(str(copy / "b"))
    assert compared(copy) in (0, 1, 2, 3, 4, 130, 143)


@settings(max_examples=60)
@given(st.data())
def test_corrupted_capsule_is_replayed_or_refused(tmp_path_factory, data):
    capsule = Path(shutil.copytree(only(STORED / "b", "capsule-*"), tmp_path_factory.mktemp("corrupted") / "copy"))
    path = capsule / "capsule.json"
    path.write_text(mutated(path.read_text(), data))
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Unreadable):
        patch.setattr("torchsan.diff.replay.ATTEMPTS", 1)
        assert replayed(str(capsule), "cpu").attempts == 1


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"op": "save.default"}, "has no op"),
        ({"op": "from_file.default"}, "has no op"),
        ({"op": "__import__('os')"}, "does not describe a call"),
        ({"settings": ["env.PYTHONPATH=."]}, "may not have"),
        ({"settings": ["python=./python"]}, "may not have"),
        ({"arguments": {"self": {"torch": "load"}}}, "no known kind"),
        ({"layouts": {"self": {"shape": [1 << 20, 1 << 20], "strides": [0, 0], "is_on_gpu": False}}}, "has over"),
        ({"tensors_sha256": ""}, "truncated"),
        ({"format": 2}, "newer"),
    ],
)
def test_capsule_can_only_ask_for_an_op_on_its_own_tensors(copy, fields, reason):
    capsule = only(copy / "b", "capsule-*")
    edit(capsule / "capsule.json", **fields)
    with pytest.raises(Unreadable, match=reason):
        replayed(str(capsule), "cpu")


def test_pipe_in_a_capsule_is_not_opened(copy):
    tensors = only(copy / "b", "capsule-*/*.safetensors")
    tensors.unlink()
    os.mkfifo(tensors)
    with pytest.raises(Unreadable, match="not a regular file"):
        read_capsule(str(tensors.parent))

"""`torchsan resume` on a job that restarts exactly, with pieces left out of its checkpoint, and with unsafe saves."""

import random
from pathlib import Path

import pytest
from harness import marked_lines, torchsan, write_script

from torchsan.findings import Label
from torchsan.rehearsal import audit
from torchsan.supervisor.resume.samples import compare_samples
from torchsan.supervisor.resume.state import Comparison
from torchsan.supervisor.resume.traces import WEIGHTS, Trace
from torchsan.tracing.resume.records import Batch, Kind, Mark, Piece, Step

PROGRAM = Path(__file__).with_name("restartable.py")
NOISY = Path(__file__).with_name("noisy_job.py")
PIECES = ["optimizer", "schedule", "scaler", "average", "annealing"]
ON_RANKS = """
    import os, torch.distributed as dist
    store, rank = os.path.abspath(f"store-{os.getpid()}"), int(not os.fork())
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", init_method=f"file://{store}", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2).cuda())
    optimizer, done = torch.optim.SGD(model.parameters()), 0
    torch.cuda.manual_seed(rank)
    if os.path.exists("state.pt"):
        weights, done, state = torch.load("state.pt", map_location="cpu")
        model.load_state_dict(weights)
        torch.cuda.set_rng_state(state)  # cause
    for step in range(done, 6):
        optimizer.zero_grad()
        model(torch.randn(4, 2, device="cuda")).square().mean().backward()
        optimizer.step()
        if step % 2 and not rank:
            torch.save((model.state_dict(), step + 1, torch.cuda.get_rng_state()), "part")
            os.replace("part", "state.pt")
    dist.destroy_process_group()
"""


def resume(folder, *arguments):
    return torchsan(folder, "resume", "--json", "report.json", *arguments)


def lines_of(result):
    return [finding["cause"]["line"] for finding in result.report["findings"]]


@pytest.mark.cold
def test_exact_restart_is_clean_and_leaves_the_files_as_they_were(tmp_path):
    (tmp_path / "state.pt").write_text("the user's")
    result = resume(tmp_path, "--again", f"{PROGRAM} {{checkpoint}}", PROGRAM, "flag")
    assert (result.status, result.rules) == (0, [])
    assert "restarted after step 8, the job goes on as before for 10 steps" in result.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"state.pt", "report.json"}
    assert (tmp_path / "state.pt").read_text() == "the user's"


def test_model_may_be_compiled(tmp_path):
    source = """
        import os
        model, done = nn.Linear(2, 2), 0
        compiled, optimizer = torch.compile(model, backend="eager"), torch.optim.Adam(model.parameters())  # cause
        if os.path.exists("state.pt"):
            weights, done = torch.load("state.pt")
            model.load_state_dict(weights)
        for step in range(done, 6):
            optimizer.zero_grad()
            compiled(torch.ones(4, 2)).square().mean().backward()
            optimizer.step()
            torch.save((model.state_dict(), step + 1), "part")
            os.replace("part", "state.pt")
    """
    result = resume(tmp_path, "--gpus", "0", script := write_script(tmp_path, source))
    assert (result.rules, lines_of(result)) == (["resume/lost-state"], [*marked_lines(script, "cause")])


def test_clean_run_that_loads_and_saves_mentions_the_command(tmp_path):
    source = """
        model = nn.Linear(1, 1)
        model.load_state_dict(model.state_dict())
        torch.optim.SGD(model.parameters()).step()
        open("last.pt", "w").close()
    """
    assert "`torchsan resume` checks" in torchsan(tmp_path, "run", write_script(tmp_path, source)).stderr


@pytest.mark.parametrize("piece", random.Random(0).sample(PIECES, 3))
def test_dropped_piece_is_named(tmp_path, piece):
    result = resume(tmp_path, PROGRAM, piece)
    assert (result.status, result.rules) == (1, ["resume/lost-state"])
    assert lines_of(result)[0] in marked_lines(PROGRAM, piece)


@pytest.mark.parametrize(
    ("word", "rule"),
    [("position", "wrong-samples"), ("length", "other-length"), ("two-files", "unsafe-save"), ("early", "lost-state")],
)
def test_fault_is_named_at_its_line(tmp_path, word, rule):
    result = resume(tmp_path, PROGRAM, word)
    assert (result.status, result.rules) == (1, [f"resume/{rule}"])
    assert lines_of(result)[0] in marked_lines(PROGRAM, word)


@pytest.mark.parametrize(
    ("word", "rule"),
    [
        ("vocabulary", "other-data"),  # https://github.com/Lightning-AI/pytorch-lightning/issues/4045
        ("holder", "lost-state"),  # https://github.com/huggingface/sentence-transformers/pull/2648
        ("rebuilt", "lost-state"),  # https://github.com/huggingface/diffusers/issues/5840
        ("split", "other-data"),
        ("temperature", "lost-state"),
        ("best", "lost-state"),
        ("unfreeze", "lost-state"),
    ],
)
def test_other_noise_does_not_hide_what_is_lost(tmp_path, word, rule):
    result = resume(tmp_path, NOISY, word)
    assert (result.status, result.rules[0]) == (1, f"resume/{rule}")
    assert lines_of(result)[0] in marked_lines(NOISY, word)


def test_number_that_is_reset_and_never_read_is_harmless(tmp_path):
    result = resume(tmp_path, NOISY, "logged")
    assert (result.status, set(result.rules)) == (0, {"resume/other-randomness"})
    assert "restarting with the job's random state" in result.stderr


def test_other_dropout_and_a_save_that_fails_loudly_are_notes(tmp_path):
    result = resume(tmp_path, PROGRAM, "random", "in-place")
    assert (result.status, result.rules) == (0, ["resume/other-randomness", "resume/fragile-save"])


def test_ranks_that_draw_alike_are_named(tmp_path):
    result = resume(tmp_path, "--gpus", 2, script := write_script(tmp_path, ON_RANKS))
    assert (result.rules[0], lines_of(result)[0]) == ("resume/ranks-draw-alike", *marked_lines(script))


def test_job_that_saves_on_a_notice_is_compared_with_one_that_got_none(tmp_path):
    result = resume(tmp_path, "--signal", "usr1", PROGRAM, "on-notice")
    assert (result.status, result.rules) == (0, [])
    assert "restarted after step 4, the job goes on as before for 14 steps" in result.stderr


@pytest.mark.parametrize(("word", "advice"), [("on-notice", "--signal"), ("flag", "--again")])
def test_job_that_does_not_save_or_does_not_load_is_never_clean(tmp_path, word, advice):
    result = resume(tmp_path, PROGRAM, word)
    assert result.status == 4
    assert advice in result.report["problems"][0]["fix"]


@pytest.mark.parametrize(
    ("job", "start", "restart", "rule"),
    [
        (["ab cd ef gh"], 2, ["gh ef"], "other-randomness"),
        (["ab cd ef gh"], 2, ["ab ef"], "wrong-samples"),
        (["ab cd ef gh"], 2, ["gh"], "wrong-samples"),
        (["ab cd", "ba ce"], 2, ["ad cb"], "other-randomness"),  # `drop_last` leaves out other samples.
        (["aa ab ba ca"], 2, ["bb ac"], "other-randomness"),  # They are drawn with replacement.
        (["ab cd", "dc ba", "ca db"], 4, ["dc ba"], "wrong-samples"),
    ],
)
def test_samples_are_judged_by_the_kind_of_difference(job, start, restart, rule):
    def trace(epochs):
        batches = (
            Batch(number, list(word.encode())) for number, words in enumerate(epochs, 1) for word in words.split()
        )
        return Trace([[Step(batches=[batch]) for batch in batches]], has_ended=True)

    assert compare_samples(trace(job), trace(restart), start).rule.id == f"resume/{rule}"


def test_trainer_that_gets_only_the_weights_is_one_finding_with_its_setting():
    """https://github.com/hiyouga/LlamaFactory/issues/512"""

    def step(sample, moments):
        state = {WEIGHTS: Piece(Kind.WEIGHTS, {"0": [1.0]}, None), "AdamW": Piece(Kind.OPTIMIZER, moments, None)}
        return Step(0, state, {"torch": 0}, [Batch(1, [sample], framework="transformers")], [1.0], [0.1])

    job = Trace([[step(0, {}), step(1, {"step:0": [1.0]})]], [Mark("save", 1, Label("train.py", 47))])
    (finding,) = Comparison(job, Trace([[step(0, {})]]), 1, is_exact=True).findings
    assert finding.cause.line == 47
    assert "resume_from_checkpoint" in finding.fix


def test_keeper_of_the_files_hears_after_the_tracer(tmp_path):
    """It takes the thread's next write for the announced one, and would leave the real file to another process."""
    heard = []
    stops = [audit.install(lambda _, name=name: heard.append(name) or 0) for name in ("keeper", "tracer")]
    (tmp_path / "state.pt").write_bytes(b"")
    for stop in reversed(stops):
        stop()
    assert heard == ["tracer", "keeper"]

"""The proof of a hang, against an independent model."""

import tempfile

from harness import shown
from hypothesis import given, settings
from hypothesis import strategies as st
from rank_logs import new_run, rank_log
from rank_programs import execute, programs, records

from torchsan.findings import Verdict
from torchsan.runlog import ranks as rank_events
from torchsan.runlog.ranks import Issued
from torchsan.supervisor.ranks import RankWatch, watch


@settings(max_examples=400)
@given(programs(), st.randoms(use_true_random=False))
def test_no_hang_is_missed_and_none_invented(program, random):
    groups, scripts = program
    reached, is_sound = execute(groups, scripts)
    with tempfile.TemporaryDirectory() as folder:
        run = new_run(folder)
        ranks, logs = RankWatch([run]), {}
        unwritten = {rank: list(records(script, reached[rank])) for rank, script in enumerate(scripts)}
        while unwritten:  # The logs appear and grow in any order.
            rank = random.choice(sorted(unwritten))
            logs[rank] = logs.get(rank) or rank_log(run, rank, len(scripts), groups[1:])
            logs[rank].write(unwritten[rank].pop(0))
            unwritten = {rank: rest for rank, rest in unwritten.items() if rest}
            ranks.catch_up()
            assert not (ranks.faults() and is_sound)
        assert bool(ranks.faults()) == (not is_sound)


def test_many_ranks_are_grouped_across_segments(tmp_path, monkeypatch):
    monkeypatch.setattr(rank_events, "JOB_BYTES", 0)
    monkeypatch.setattr(rank_events, "LEAST_RANK_BYTES", 3000)
    run = new_run(tmp_path)
    for rank in range(64):
        log = rank_log(run, rank, 64)
        for _ in range(20):
            log.write(Issued(0, "all_reduce", "float32[4]", 0))
        log.write(Issued(0, "barrier" if rank == 31 else "all_reduce", "", 0))
    ranks = RankWatch([run])
    ranks.catch_up()
    (finding,) = ranks.faults()
    assert "ranks 0-30, 32-63" in finding.message
    assert "`barrier()` on rank 31" in finding.message


def test_slow_or_missing_rank_is_a_note_and_no_fault(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "STALL_SECONDS", -1)
    run = new_run(tmp_path)
    rank_log(run, 0, 3).write(Issued(0, "barrier", "", 0))
    rank_log(run, 1, 3)
    ranks = RankWatch([run])
    ranks.catch_up()
    (note,) = ranks.new_stalls()
    assert (ranks.faults(), ranks.new_stalls(), note.severity) == ([], [], "note")
    assert note.notes == ["rank 0: waiting in `barrier()` at train.py:7", "rank 1: in its own code", "rank 2: no log"]
    shown(Verdict([note]))


def test_generations_are_kept_apart(tmp_path):
    run = new_run(tmp_path)
    rank_log(run, 0, 2, job="first").write(Issued(0, "barrier", "", 0))
    rank_log(run, 1, 2, job="second").write(Issued(0, "broadcast", "float32[1], root 0", 0))
    ranks = RankWatch([run])
    ranks.catch_up()
    assert ranks.faults() == []

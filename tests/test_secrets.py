"""What is shared holds no secret, and still says what ran and what went wrong. Every secret here is made up."""

import ast
import json
import random
import shlex
import shutil
import string
import sys
import time
from pathlib import Path

import pytest
import torch
from harness import STORED_RUN, torchrun, torchsan, torchsan_here, write_script
from hypothesis import given
from hypothesis import strategies as st

from torchsan.config.sides import SideSettings
from torchsan.findings import Edit, Finding
from torchsan.findings.rules import CATALOGUE
from torchsan.findings.suppression import suppress
from torchsan.runlog import EventReader, EventWriter, Kind, RunDirectory
from torchsan.runlog.marks import marked
from torchsan.runlog.secrets import command_without_secrets, record_without_secrets, without_secrets
from torchsan.runlog.secrets.literals import mask_source
from torchsan.supervisor.raised import fatal_errors
from torchsan.supervisor.unobserved import nothing_observed

MARK = "made".upper() + "UP"
WORD = MARK + "word"
TOKEN = "hf" + "_" + MARK + "source" + "0" * 24
RANDOM = "".join(random.Random(0).choices(string.ascii_letters + string.digits, k=32))
HEX = random.Random(0).randbytes(20).hex()
RULE = CATALOGUE["device/mixed-operands"]


def masked(source):
    return mask_source(source, lambda text: ())[0]


def held_in(*paths):
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
    return "".join(file.read_text(errors="replace") for file in files)


@pytest.mark.parametrize(
    ("command", "kept"),
    [
        ("python t.py --lr 3e-4 --batch-size 64 --steps 20000 --seed 1337 --gpus 0,1 --amp bf16 -v", None),
        ("torchrun --nproc-per-node=2 -m pkg.train +trainer.max_epochs=3 --max-tokens 4096", None),
        ("env CUDA_VISIBLE_DEVICES=0 accelerate launch --mixed_precision fp16 src/t.py", None),
        ("python -uB -m torch.distributed.run --master-port 29511 t.py", None),
        ("bash scripts/run.sh 8", None),
        ("python t.py --warmup 1500 --vocab 50257 --ema 0.9999 --lr 2.5e-05 --seed 20240101 -epochs 10", None),
        ("python t.py SECRET SECRET.py -m SECRET", "python t.py *** *** -m ***"),
        ("python t.py -pSECRET -SECRET --SECRET", "python t.py -p*** -M*** ***"),
        ("python t.py --door 482115 48151623 -p4821 --pin 123", "python t.py --door *** *** -p*** --pin ***"),
        ("python t.py --db-pass a=b --password adam a.b=SECRET", "python t.py --db-pass *** --password *** a.b=***"),
        ("python t.py SECRET== SECRET=1 s3://SECRET/t.py", "python t.py *** *** ***"),
        ("python -c 'login(\"SECRET\")' SECRET", "python -c *** ***"),
        ("env X=SECRET python -Ic SECRET", "env X=*** python -Ic ***"),
        ("bash -lc 'SECRET; echo SECRET | x && python t.py'", "bash -lc '*** ; echo *** | *** && python t.py'"),
        ("sh -c \"sh -c 'X=SECRET python t.py' # SECRET\"", "sh -c \"sh -c 'X=*** python t.py' *** ***\""),
        ("sh -c 'python t.py \"SECRET'", "sh -c ***"),
        ("sh -c '/bin/tool SECRET t.py'", "sh -c '*** *** t.py'"),
        ("./run.sh --url host/SECRET/run", "./run.sh --url ***"),
        ("python t.py --use_8bit_adam --l2reg 1 --wav2vec2-layers 12 model.d_model=512", None),
    ],
)
def test_command_keeps_only_what_is_harmless(command, kept):
    words = command_without_secrets(shlex.split(command.replace("SECRET", WORD)))
    assert words == shlex.split(kept or command)
    assert command_without_secrets(words) == words


@given(st.lists(st.sampled_from([*"-=;'\" \n/", "-c", "-m", "sh", "python", "--a", "--key", " t.py ", WORD])))
def test_no_spelling_lets_a_word_through(pieces):
    text = "".join(pieces)
    for command in ["python", "t.py", *text.split(" ")], ["sh", "-c", f"python t.py {text}"]:
        assert WORD not in " ".join(command_without_secrets(command))


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("sh -c 'cd src && /opt/venv/bin/python3.11 -uIB t.py'", "`python -I` skips"),
        ("sudo docker run -e X=1 image python t.py", "`docker` runs it"),
        ("sh -c 'PYTHONPATH=src python t.py'", "it replaces PYTHONPATH"),
        ("sh -c 'PYTHONPATH=src:${PYTHONPATH} python t.py'", "never imported torch"),
    ],
)
def test_advice_is_given_from_the_masked_command(command, advice):
    assert advice in nothing_observed(command_without_secrets(shlex.split(command)), python_started=False).message


@pytest.mark.parametrize(
    ("secret", "source"),
    [
        (TOKEN, 'load("@")'),
        (TOKEN, "x = f\"{load('@')!r:>{width}} {{@}}\""),
        (TOKEN, 'x = """é\n@\\\n"""  # @'),
        (RANDOM, 'load("a", b"@")'),
        (RANDOM, 'post("https://hooks.invalid/services/@")'),
        (HEX, 'wandb.setup("@")'),
        ("swordfish", 'wandb.login(key="@")'),
        ("swordfishes42", 'KEY = "@"'),
        ("swordfish", 'user, password = "me", "@"'),
        ("swordfish", 'password, user = "@", "me"'),
        ("swordfish", 'setattr(config, "password", "@")'),
        ("swordfish", 'os.system("wandb login @; tool --token @")'),
        ("swordfish42", "connect()  # the password is @"),
        (WORD, 'load("https://host.invalid/a.tar?v=2&x=@")'),
        ("swordfish", 'load("https://@@host.invalid/r")'),
        ("sword/fish", 'load("postgres://me:@@host.invalid/db")'),
        ("swordfish", 'PASSWORD: str = (\n    "@\\N{EM DASH}\\""\n)'),
        ("swordfish", 'os.environ["HF_TOKEN"] = "@"; connect("@")'),
        ("swordfish", 'os.environ.setdefault("WANDB_API_KEY", "@")'),
        ("swordfish", 'password = os.getenv("DB", "@")'),
        ("swordfish", 'parser.add_argument("--db-pass", type=str, default="@")'),
        ("swordfish", 'run(["tool", "--token", "@"])'),
        ("swordfish", 'get(url, auth=("me", "@"), headers={"X-Api-Key": "@"})'),
        ("swordfish", 'def f(clientSecret="@"): login("@")'),
        ("swordfish", 'config = \'{"api_key": "@"}\''),
        ("swordfish", 'os.system("mysql -u me -p@")'),
        (WORD, 'header = "Authorization: Bearer @"'),
        ("48151623", "connect(password=@)"),
    ],
)
def test_source_loses_its_secrets_and_keeps_its_shape(secret, source):
    source = source.replace("@@", "@\0").replace("@", secret).replace("\0", "@")
    result = masked(source)
    assert secret not in result
    assert all(a == b or b in "*_" for a, b in zip(source, result, strict=True))
    assert len(ast.parse(result).body) == len(ast.parse(source).body)
    assert (result.count("\n"), masked(result)) == (source.count("\n"), result)


@given(
    st.lists(
        st.sampled_from(["{x}", "{{", "}}", "{x!r:>{w}}", "{d['k']}", "\\x41", "\\\\", '\\"', "\\\n", " é", TOKEN])
    )
)
def test_masked_literals_still_parse(pieces):
    for start in 'password = f"', 'password = "', 'password = r"', 'x = f"':
        result = masked(f'{start}{"".join(pieces)} {TOKEN}"')
        assert ast.parse(result).body and not result.endswith(f'{TOKEN}"')


@pytest.mark.parametrize(
    "line",
    [
        'model = load("OpenGVLab/InternVL3-1B-hf", token=os.environ["HF_TOKEN"], pad_token="[PAD]")',
        'model = load("facebook/m2m100_418M", "Wav2Vec2BertForXVector", token=args.token)',
        f'model = load("gpt2", revision="{HEX}")',
        'best = sorted(rows, key=itemgetter("val_loss")); key = "encoder.layer1.weight"',
        'headers = {"Authorization": f"Bearer {token}"}; password_file = "a.txt"',
        'init_process_group("nccl", init_method="tcp://127.0.0.1:29500")',
        'loader = DataLoader(data, pin_memory=True); alphabet = "abcdefghijklmnopqrstuvwxyz0123456789"',
    ],
)
def test_ordinary_lines_stay(line):
    assert masked(line) == line


def test_ordinary_code_and_messages_stay():
    source = "".join(path.read_text() for path in sorted(Path(torch.nn.__file__).parent.glob("parallel/*.py")))
    changed = [a for a, b in zip(source.split("\n"), masked(source).split("\n"), strict=True) if a != b]
    assert [line for line in changed if "http" not in line] == []
    for text in "Missing key(s): 'fc.weight'", "unknown token 'abc'", "cannot open /tmp/tmpx8_k2q9z/model.safetensors":
        assert without_secrets(text) == text


@pytest.mark.parametrize(
    "unit", ["a", "aB3", "a/", "://", "://a:", "a?", "key=", "'", "\\", "(", "login ", "eyJ-", "# "]
)
def test_long_lines_take_linear_time(unit):
    text = unit * (100_000 // len(unit))
    started = time.process_time()
    assert len(masked(f'key = f"{text}"')) > len(text)
    without_secrets(text)
    command_without_secrets(["sh", text, "-c", text])
    assert time.process_time() - started < 3


def test_values_of_variables_and_arguments_are_masked_where_they_recur(monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "swordfish")
    monkeypatch.setenv("DATABASE", "postgres://me:" + "marlinfish@db.invalid/x")
    monkeypatch.setattr(sys, "argv", ["t.py", "--freeze", "encoder", "--x", json.dumps({"y": WORD}), "48151623"])
    assert without_secrets(f"swordfish marlinfish encoder {WORD} 48151623") == "*** *** *** *** ***"
    assert record_without_secrets({"message": f"encoder: {WORD}"}) == {"message": "encoder: ***"}


def test_edit_with_a_secret_is_dropped_and_comments_still_suppress(check, tmp_path):
    verdict = check(f"""
        x = torch.ones(2, device="cuda")
        y = torch.zeros(len("{TOKEN}") // 20 + 1)  # password={WORD}#torchsan: ignore[device]
        z = len("é{TOKEN}"), x + y
    """)
    (finding,) = suppress(verdict, ()).suppressed
    assert finding.edits == []
    assert finding.symptom.source[finding.symptom.start : finding.symptom.end] == "x + y"
    assert MARK not in held_in(tmp_path / "run")
    for line, is_kept in (f'f("{TOKEN}")', False), ('f("a")', True):
        for text, source in (line, "x"), ("x", line):
            edits = [Edit("a.py", 1, 1, 1, 1, "y", "y"), Edit("a.py", 2, 1, 2, 2, text, source)]
            stored = Finding(RULE, "", None, "", edits=edits)
            assert record_without_secrets(stored).edits == edits * is_kept
            assert len(record_without_secrets(stored.to_record())["edits"]) == 2 * is_kept


@pytest.mark.parametrize(("text", "is_fatal"), [("f'failed({error!r})'", True), ("'another'", False)])
def test_error_is_recognised_though_its_text_is_not_stored(check, tmp_path, text, is_fatal):
    check(f"""
        try:
            torch.ones(2, device="cuda") + torch.ones(2)
        except RuntimeError as error:
            text = {text}
        raise ValueError(text, "sword" + "fish")
    """)
    assert bool(fatal_errors(EventReader(RunDirectory(str(tmp_path / "run"))).read_new())) == is_fatal
    assert "ValueError" in held_in(tmp_path / "run")
    assert "swordfish" not in held_in(tmp_path / "run")


def test_held_upload_is_logged_without_secrets(tmp_path):
    run = RunDirectory(str(tmp_path))
    run.create()
    EventWriter(run).write(Kind.UPLOAD_HELD, service="Hub", what=f"a commit to me/model and {TOKEN}")
    assert "a commit to me/model and ***" in held_in(tmp_path)


def test_masked_settings_are_still_told_apart(tmp_path, monkeypatch):
    one, again, other = (SideSettings(("cpu", f"env.A={value}", "env.B=1")) for value in (WORD, WORD, WORD + "s"))
    assert one.public_words == again.public_words != other.public_words
    assert str(one) == str(SideSettings(tuple(other.public_words))) == "cpu env.A=*** env.B=1"
    here = marked([WORD], ["***"])
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert marked([WORD], ["***"]) != here  # So nobody else can try passwords against it.


def test_report_masks_what_an_earlier_release_stored(tmp_path):
    run = shutil.copytree(STORED_RUN, tmp_path / "run")
    for log in (run / "events").glob("*.jsonl"):
        text = log.read_text().replace('"source": "', f'"source": "load(\'{TOKEN}\'); ')
        text = text.replace('"message": "', f'"message": "{WORD} ')
        log.write_text(text.replace('"], "virtual_gpus"', f'", "--x", "{WORD}"], "virtual_gpus"'))
    assert TOKEN in held_in(run) and WORD in held_in(run)
    result = torchsan_here(tmp_path, "report", "--html", "r.html", "--sarif", "r.sarif", run)
    assert result.status == 1
    assert MARK not in result.stderr + held_in(*tmp_path.glob("r*.*"))


def test_page_run_directory_and_recording_hold_no_secret(tmp_path):
    write_script(
        tmp_path,
        f"""
        import os, sys
        def load(token): return nn.Linear(2, 2).to("cuda" if torch.cuda.is_available() else "cpu")
        PASSWORD = "{MARK}literal"
        try:
            load(token="{TOKEN}")(torch.ones(2)).sum().backward()
        except RuntimeError as error:
            raise ValueError(PASSWORD, sys.argv, os.environ["DOOR"]) from error
        """,
    )
    arguments = """train.py --lr 0.1 --wandb-key @wandb wandb.key=@hydra --db-pass @db --config '{"api_key": "@json"}'
        --data 'https://data.invalid/a.tar?sig=@sig' --repo https://@pat%git.invalid/r --hf-token @token
        --header 'Authorization: Bearer @bearer' --password @pass"""
    arguments = shlex.split(arguments.replace("@", MARK).replace("%", "@"))
    options = "--html", "r.html", "--sarif", "r.sarif", "--run-dir", "rd"
    ran = torchsan(tmp_path, "run", *options, "--", "env", f"DOOR={MARK}door", sys.executable, *arguments)
    assert ran.status == 1
    assert "train.py --lr 0.1 --wandb-key" in held_in(tmp_path / "r.html")
    assert MARK not in held_in(*(tmp_path / name for name in ("r.html", "r.sarif", "report.json", "rd")))
    shutil.rmtree(tmp_path / "rd" / "files")  # As docs/sharing.md advises.
    assert torchsan_here(tmp_path, "report", "rd").status == 1
    options = "--out", "rec", "--with", "cpu", "--with", f"env.WANDB_KEY={MARK}env"
    recorded = torchsan(tmp_path, "record", *options, *arguments)
    assert recorded.status == 0
    assert "load(token=" in held_in(tmp_path / "rec")
    assert MARK not in recorded.stderr + held_in(tmp_path / "rec")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_advice_to_record_elsewhere_holds_no_secret(tmp_path):
    result = torchsan_here(tmp_path, "diff", "--a", f"env.A={WORD}", "--b", "cuda", "--", "python", "t.py", WORD)
    assert "--with 'env.A=***' -- python t.py '***'" in result.stderr
    assert MARK not in result.stderr


def test_hang_is_explained_from_masked_source(tmp_path):
    script = write_script(
        tmp_path,
        f"""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        for key in ["{TOKEN}"]:
            if dist.get_rank() == len("{TOKEN}") * 0:
                dist.all_reduce(torch.ones(len("{TOKEN}")))
        dist.barrier()
        """,
    )
    result = torchsan(tmp_path, "run", "--gpus", 0, "--run-dir", "rd", "--html", "r.html", *torchrun(2), script)
    assert result.report["findings"][0]["cause"]["line"] == 5
    assert MARK not in held_in(tmp_path / "rd", tmp_path / "r.html", tmp_path / "report.json")
    (copy,) = (tmp_path / "rd" / "ranks").glob("*.source")
    assert copy.read_text() == script.read_text().replace(TOKEN, "*" * len(TOKEN))

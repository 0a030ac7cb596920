"""`torchsan fix`, by the command."""

import subprocess
import sys

import pytest
from harness import PROGRAMS, quick_starts, torchrun, torchsan, write_script

from torchsan.config.errors import UsageError
from torchsan.findings import Edit, Finding, Label, Verdict
from torchsan.findings.rules.device import MIXED_OPERANDS, NUMPY_OF_GPU_TENSOR, OUTPUT_LEFT_GPU
from torchsan.supervisor.fix.patch import DoesNotApply, Patch
from torchsan.supervisor.fix.prove import objection

LAYERS = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.linspace(1, 2, 4)  # é
            self.layers = [nn.Linear(4, 4), nn.Linear(4, 4)]
            self.head = nn.Linear(4, 1)

        def forward(self, x):
            x = x * self.scale + torch.arange(
                4
            )
            return self.head(self.layers[1](self.layers[0](x)))"""
TRAIN = """
    from layers import Net
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Net().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x, y in torch.utils.data.DataLoader([(torch.rand(4), torch.rand(1)) for _ in range(6)], batch_size=2):
        x.to(device)
        loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(loss.item())
"""
STRAY = 'device = "cuda"\nprint("mine")\ntorch.ones(3).to(device) + torch.ones(3)\n'


def fix(folder, *arguments):
    return torchsan(folder, "fix", "--json", "report.json", *arguments)


def test_five_faults_in_two_files_are_mended_by_one_command(tmp_path):
    layers, script = write_script(tmp_path, LAYERS, "layers.py"), write_script(tmp_path, TRAIN)
    layers.write_bytes(layers.read_bytes().replace(b"\n", b"\r\n"))
    result = fix(tmp_path, "--write", "--gpus", 1, script)
    assert (result.status, result.stderr.count("torchsan: mended "), result.rules) == (0, 5, [])
    assert layers.read_bytes().count(b"\n") == layers.read_bytes().count(b"\r\n")
    with quick_starts():
        on_cpu = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert torchsan(tmp_path, "run", "--gpus", 1, script).stdout == on_cpu.stdout != ""


@pytest.mark.cold
def test_without_write_the_patch_is_all_that_comes_out(tmp_path):
    script = tmp_path / "my träin.py"
    script.write_bytes(before := f"\ufeffimport torch\n{STRAY}assert __file__.endswith('in.py') # é".encode())
    changed = script.stat().st_ctime_ns
    result = fix(tmp_path, script.name)
    assert (result.status, result.rules, result.report["command_status"]) == (1, ["device/mixed-operands"], 1)
    assert (script.read_bytes(), script.stat().st_ctime_ns) == (before, changed)
    subprocess.run(["git", "apply"], input=result.stdout.encode(), cwd=tmp_path, check=True)
    assert script.read_bytes() == before.replace(b"+ torch.ones(3)", b"+ torch.ones(3, device=device)")


def test_no_cache_of_bytecode_is_read_or_left(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    module, script = write_script(tmp_path, STRAY, "part.py"), write_script(tmp_path, "import part")
    subprocess.run([sys.executable, "-m", "compileall", "-q", module], check=True)
    assert "device=device" in fix(tmp_path, script).stdout
    assert torchsan(tmp_path, "run", script).rules == ["device/mixed-operands"]


def test_repair_may_take_two_edits(tmp_path):
    script = write_script(tmp_path, 'device = "cuda"\na = torch.ones(3)\nb = a + torch.ones(3)\na.to(device) + b\n')
    assert fix(tmp_path, "--write", script).status == 0


def test_edit_that_breaks_the_program_is_not_kept(tmp_path):
    script = write_script(tmp_path, 'device = "cuda"\nx = torch.ones(3)\nassert x.is_cpu\nx.cuda() + x\n')
    before, result = script.read_text(), fix(tmp_path, "--write", script)
    assert (result.status, result.stdout, script.read_text()) == (1, "", before)
    assert "not mended: device/mixed-operands at train.py:3; with its edit, the run ends earlier" in result.stderr


def test_unexplained_failure_shows_its_traceback(tmp_path):
    result = fix(tmp_path, write_script(tmp_path, "1 / 0"))
    assert (result.status, result.stdout, result.stderr.count("ZeroDivisionError")) == (3, "", 1)


def test_ranks_run_the_patch(tmp_path):
    script = PROGRAMS / "device" / "dist_shared_gpu.py"
    result = fix(tmp_path, *torchrun(2), script)
    assert '+    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))' in result.stdout
    assert result.rules == ["device/ranks-share-gpu"]


def test_file_that_has_changed_is_not_overwritten(tmp_path):
    (script := tmp_path / "train.py").write_text("x = 1\n")
    edits = [Edit(str(script), 1, 5, 1, 6, "2", "x = 1")]
    patch = Patch().with_edits(edits)
    script.write_text("x = 3\n")
    with pytest.raises(UsageError, match="has changed meanwhile"):
        patch.write()
    with pytest.raises(DoesNotApply, match="has changed since it ran"):
        Patch().with_edits(edits)
    assert script.read_text() == "x = 3\n"


def at(line, rule=MIXED_OPERANDS, step=0, raises=True):
    return Finding(rule, "", Label("a.py", line), "", step=step, raises=raises)


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (Verdict([at(10)], steps=3), None),
        (Verdict([at(20, OUTPUT_LEFT_GPU, step=2, raises=False)], steps=3), None),
        (Verdict([at(6, step=1)], steps=3), "still there"),
        (Verdict([at(20, OUTPUT_LEFT_GPU, raises=False)], steps=3), "leads to"),
        (Verdict([at(20, NUMPY_OF_GPU_TENSOR, step=2)], steps=3), "leads to"),
        (Verdict(steps=2), "ends earlier"),
    ],
)
def test_edit_counts_only_if_it_did_its_job(after, reason):
    before, new_line = Verdict([at(5, step=1), at(9)], steps=3), Edit("a.py", 5, 1, 5, 1, "pass\n")
    against = objection(before.findings[0], before, after, [[new_line]])
    assert against is None if reason is None else reason in against.reason

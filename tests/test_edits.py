"""Each suggested edit is applied and run. The programs assert their own results, such as a tensor's device."""

import json
import textwrap
from dataclasses import replace

import pytest
from harness import PRELUDE, PROGRAMS, header_of, verdict_on, write_script

from torchsan.findings import Edit, Finding, Label, Outcome, Verdict
from torchsan.findings.edit import apply_edits, migrate_edit
from torchsan.findings.rules.device import MIXED_OPERANDS
from torchsan.report.as_html import as_html
from torchsan.report.as_json import as_json
from torchsan.report.as_sarif import as_sarif
from torchsan.report.terminal import verdict_lines

pytestmark = pytest.mark.filterwarnings("ignore")


def adding(stray):
    return f'device = "cuda"\nstray = {stray}\ntorch.ones(3).cuda() + stray\nassert stray.is_cuda\n'


def module(forward, call="Net().cuda()(torch.ones(4, 3).cuda())", init="pass"):
    """The program ends by asserting that the call's result is on the GPU."""
    init, forward = (textwrap.indent(textwrap.dedent(code).strip("\n"), " " * 8) for code in (init, forward))
    return (
        "import numpy as np\nclass Net(nn.Linear):\n    def __init__(self):\n        super().__init__(3, 3)\n"
        f"{init}\n    def forward(self, x, y=None):\n{forward}\nresult = {call}\nassert result.is_cuda\n"
    )


REORDER = "out = torch.zeros(x.shape[0], 3)\nout[x] = super().forward(y)\nreturn out"
MENDED = {
    "factory": (adding("torch.ones(3)"), "torch.ones(3, device=device)"),
    "bracketed argument": (adding("torch.ones((1 + 2))"), "torch.ones((1 + 2), device=device)"),
    "call over several lines": (adding("torch.ones(\n  (1 +\n   2\n  ),  # (é)\n)"), "  ), device=device,  # (é)"),
    "non-ASCII source": (adding('len("é漢🙂") * torch.ones(len("é漢🙂"))'), '(len("é漢🙂"), device=device)'),
    "device=None": (adding("torch.ones(3, device=None)"), "torch.ones(3, device=device)"),
    "options": (adding('torch.ones(3, **{"device": None})'), "}).to(device)"),
    "cpu generator": (adding("torch.rand(3, generator=torch.Generator())"), "Generator()).to(device)"),
    "host memory": (adding("torch.frombuffer(bytearray(12), dtype=torch.float32)"), "float32).to(device)"),
    "legacy type": (adding("torch.FloatTensor(3).zero_()"), "FloatTensor(3).to(device).zero_()"),
    "running total": (
        'gpu = torch.device("cuda")\ntotal = torch.tensor(0.0)\ntotal += torch.ones(4).cuda().sum()\n'
        "assert total.is_cuda and total == 4",
        "torch.tensor(0.0, device=gpu)",
    ),
    "argument that moves later": (
        module("noise = torch.rand(3)\nx = x.cuda()\nreturn x + noise", "Net()(torch.ones(3), torch.ones(3).cuda())"),
        "torch.rand(3, device=y.device)",
    ),
    "NumPy array beside a tensor": (
        module(REORDER, "Net().cuda()(np.array([1, 0]), torch.ones(2, 3).cuda())").replace("out[x]", "out[:]"),
        "torch.zeros(x.shape[0], 3, device=y.device)",
    ),
    "replica": (
        'device = "cuda"\n' + module("return x + torch.ones(3)", "nn.DataParallel(Net().cuda())(torch.ones(4, 3))"),
        "torch.ones(3, device=x.device)",
    ),
    "gradient": (
        'device = "cuda"\nx = torch.ones(2, device=device, requires_grad=True)\n(2 * x).backward(torch.ones(2))\n'
        "assert x.grad.is_cuda and x.grad.tolist() == [2, 2]",
        "backward(torch.ones(2, device=device))",
    ),
    "collective": (
        """
        import torch.distributed as dist
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        other, own = "cuda:1", "cuda:0"
        count = torch.tensor([3])
        try:
            dist.all_reduce(count)
        finally:
            dist.destroy_process_group()
        assert count.is_cuda and count == 3
        """,
        "torch.tensor([3], device=own)",
    ),
    "dropped move": ("x = torch.ones(3)\nx.to(\n  0)\ntorch.ones(3).cuda() + x\nassert x.is_cuda", "x = x.to(\n"),
    "dropped move of an entry": (
        'b = {"é": torch.ones(3)}\nb["é"].cuda()\ntorch.ones(3).cuda() + b["é"]\nassert b["é"].is_cuda',
        'b["é"] = b["é"].cuda()',
    ),
    "dropped move in a loop": (
        "for x in [torch.ones(3)]:\n    x.cuda()\n    torch.ones(3).cuda() + x\n    assert x.is_cuda",
        "x = x.cuda()",
    ),
    "numpy": (
        "x = torch.ones(2, device=0, requires_grad=True)\nassert ((x + x)\n  .numpy().tolist() == [2, 2])",
        "  .detach().cpu().numpy()",
    ),
    "attribute over several lines": (
        module("return x + self.table", init='self.table = torch.tensor(\n    [1, 2, len("{}")]  # Kept.\n)')
        + 'assert result[0].tolist() == [2, 3, 3] and "table" not in Net().state_dict()',
        "# Kept.\n        ), persistent=False)",
    ),
    "annotated attribute": (
        module("return x + self.table", init="self.table: torch.Tensor = torch.ones(3)"),
        'self.register_buffer("table", torch.ones(3), persistent=False)',
    ),
    "attribute on the first gpu": (
        module("return x + self.t", "nn.DataParallel(Net().cuda())(torch.ones(4, 3))", "self.t = torch.ones(3).cuda()"),
        'self.register_buffer("t", torch.ones(3).cuda(), persistent=False)',
    ),
    "wrapped attribute": (
        "model = nn.DataParallel(nn.Linear(3, 2).cuda())\nassert (model\n  .out_features) == 2",
        "  .module.out_features",
    ),
    "single sample": (
        "layer, x = nn.Linear(8, 2).cuda(), torch.rand(8).cuda()\n"
        "torch.testing.assert_close(nn.DataParallel(layer)(x), layer(x)[None])",
        "(layer)(x.unsqueeze(0))",
    ),
}
MENDED |= {
    "device that is named later": (
        'x = torch.ones(3)\ndevice = "cuda"\ntorch.ones(3).to(device) + x',
        'x = torch.ones(3)\ndevice = "cuda"\ntorch.ones(3).to(device) + x.to(device)',
    ),
    "global that a local hides": (
        'device = "cuda"\n' + module("z = torch.ones(3)\ndevice = 0\nreturn z + self.bias", "Net().cuda()(None)"),
        "z.to(self.bias.device) + self.bias",
    ),
    "one gpu's name in a replica": (
        'device = "cuda"\n'
        + module("return torch.ones(3) + self.bias", "nn.DataParallel(Net().cuda())([torch.ones(4, 3)])"),
        "torch.ones(3).to(self.bias.device) + self.bias",
    ),
    "helper that has returned": (
        "def like(x):\n    return torch.ones(len(x))\nx = torch.ones(3).cuda()\nx + like(x)",
        "torch.ones(len(x), device=x.device)",
    ),
    "helper that knows no gpu": (
        "def table():\n    return torch.ones(3)\nx = torch.ones(3).cuda()\nx + table()",
        "x + table().to(x.device)",
    ),
    "device in the settings": (
        "import argparse\nargs = argparse.Namespace(device='cuda')\nlayer = nn.Linear(3, 3)\n"
        "layer(torch.ones(3, device=args.device))",
        "nn.Linear(3, 3).to(args.device)",
    ),
    "layer added after the move": (
        "model = nn.Sequential(nn.Linear(3, 3)).cuda()\nmodel.head = nn.Linear(3, 1)\ndevice = 'cuda'\n"
        "model(torch.ones(3, device=device))",
        "nn.Linear(3, 1).cuda()",
    ),
    "batch": (
        "device = 'cuda'\nfor x, y in torch.utils.data.DataLoader([(torch.ones(3), torch.ones(3))]):\n"
        "    x.to(device) + 2 * y\n    assert y.is_cuda",
        ":\n    y = y.to(device)\n    x.to",
    ),
    "attribute that exists": (
        module("return x + self.table", init="self.table = None\nself.table = torch.ones(3)"),
        "x + self.table.to(x.device)",
    ),
    "list of layers": (
        module("return self.more[0](x)", init="self.more = [nn.Linear(3, 3) for _ in range(2)]"),
        "nn.ModuleList([nn.Linear(3, 3) for _ in range(2)])",
    ),
    "dict of parameters": (
        module("return x + self.more['a']", init="self.more = {}\nself.more['a'] = nn.Parameter(torch.ones(3))"),
        "self.more = nn.ParameterDict()",
    ),
    "moved parameter": (
        "w = nn.Parameter(torch.ones(3) * 2).to(0)\ntorch.optim.SGD([w])\nassert w.is_cuda",
        "nn.Parameter((torch.ones(3) * 2).to(0))\n",
    ),
    "moved leaf": (
        "w = torch.ones(3, requires_grad=True).cuda()\ntorch.optim.SGD([w])\nassert w.is_cuda and w.requires_grad",
        ".cuda().detach().requires_grad_()",
    ),
    "list for NumPy": (
        "import numpy as np\nlosses = [torch.ones(()).cuda()]\nassert np.mean(losses) == 1",
        "np.mean([each.cpu() for each in losses])",
    ),
    "lengths": (
        "n = torch.ones(1).long().cuda()\nnn.utils.rnn.pack_padded_sequence(torch.ones(1, 1, 1).cuda(), n)",
        "n.cpu())",
    ),
    "optimizer state": (
        "model = nn.Linear(3, 1)\nopt = torch.optim.Adagrad(model.parameters())\nmodel.cuda()  # Late.\n"
        "model(torch.ones(3).cuda()).backward()\nopt.step()",
        "# Late.\nopt.load_state_dict(opt.state_dict())\n",
    ),
}
NO_EDIT = {
    "NumPy array alone": module(
        "out = torch.zeros(x.shape)\nout[:] = self.bias\nreturn out + self.bias", "Net().cuda()(np.ones(3))"
    ),
    "move of a call's result": "b = {0: torch.ones(3)}\nb.get(0).cuda()\ntorch.ones(3).cuda() + b[0]",
    "numpy of another object": 'exec("class Box:\\n def numpy(_): return torch.ones(1).cuda().numpy()")\nBox().numpy()',
    "move in a tuple": "b = (torch.ones(3),)\nb[0].cuda()\ntorch.ones(3).cuda() + b[0]",
    "move of a global": "x = torch.ones(3)\ndef f():\n    x.cuda()\n    torch.ones(3).cuda() + x\nf()",
    "move in a helper": "def move(x):\n    x.cuda()\nx = torch.ones(3)\nmove(x)\ntorch.ones(3).cuda() + x",
    "move of an alias": "x = y = torch.ones(3)\ny.cuda()\ntorch.ones(3).cuda() + x",
    "move of a loop variable": "b = [torch.ones(3)]\nfor x in b:\n    x.cuda()\n    n = 1\ntorch.ones(3).cuda() + b[0]",
    "write that a copy would swallow": "sums = torch.zeros(2, 3)\nsums[0].add_(torch.ones(3).cuda())",
    "secret on a later line": 'device = "cuda"\ntorch.ones(3).cuda() + torch.ones(\n  3 * len(dict(password="hunter2'
    + 'hunter2")))',
}


def mended(folder, script, edits, gpus=2, encoding="utf-8"):
    """Apply the edits to a copy, and return its text and its verdict."""
    assert {edit.file for edit in edits} == {str(script)}
    text = apply_edits(script.read_bytes().decode(encoding), edits)
    (again := folder / "again").mkdir()
    (again / script.name).write_bytes(text.encode(encoding))
    return text, verdict_on(again, again / script.name, gpus)


@pytest.mark.parametrize(("source", "expected"), MENDED.values(), ids=MENDED)
def test_edit_mends_the_result(tmp_path, source, expected):
    script = write_script(tmp_path, source)
    (finding,) = json.loads(as_json(verdict_on(tmp_path, script, 2)))["findings"]
    text, verdict = mended(tmp_path, script, [Edit(**edit) for edit in finding["edits"]])
    assert expected in text
    assert (verdict.outcome, verdict.findings) == (Outcome.CLEAN, [])


@pytest.mark.parametrize("source", NO_EDIT.values(), ids=NO_EDIT)
def test_no_edit_where_it_would_be_wrong(check, source):
    verdict = check(source)
    assert ([finding.edits for finding in verdict.findings], verdict.problems) == ([[]], [])


@pytest.mark.parametrize(
    "name",
    [
        "device/mask_in_custom_backward",
        "device/numpy_in_forward_hook",
        "device/output_on_cpu",
        "device/plain_tensor_attribute",
        "device/to_result_dropped",
        "dataparallel/split_features",
        "dataparallel/tensor_attribute",
    ],
)
def test_mended_program_prints_what_its_fixed_twin_does(tmp_path, capsys, name):
    script = PROGRAMS / f"{name}.py"
    gpus = int(header_of(script)["gpus"])
    (finding,) = verdict_on(tmp_path, script, gpus).findings
    capsys.readouterr()
    assert mended(tmp_path, script, finding.edits, gpus)[1].outcome == Outcome.CLEAN
    printed = capsys.readouterr().out
    (tmp_path / "twin").mkdir()
    verdict_on(tmp_path / "twin", script, gpus, "--fixed")
    assert printed == capsys.readouterr().out != ""


@pytest.mark.parametrize(("encoding", "head"), [("latin-1", "# coding: latin-1\n"), ("utf-8-sig", "")])
def test_encoding_and_line_endings_are_kept(tmp_path, encoding, head):
    source = module("return x + self.é", init="\f\nself.é = torch.tensor(\n    [1, 2, len('é')])")
    script = tmp_path / "train.py"
    script.write_bytes((head + PRELUDE + source).replace("\n", "\r\n").encode(encoding))
    text, verdict = mended(tmp_path, script, verdict_on(tmp_path, script, 2).findings[0].edits, encoding=encoding)
    assert verdict.outcome == Outcome.CLEAN
    assert text.count("\r\n") == text.count("\n") == script.read_bytes().count(b"\n")


def test_noting_the_names_in_reach_leaves_the_variables_alone(check):
    verdict = check("""
        def frees():
            big = torch.ones(1024, device="cuda")
            torch.ones(1)
            del big
            assert torch.cuda.memory_allocated() == 0
        def converts(a, b):
            for name, value in locals().items():
                torch.tensor(value)
        frees(), converts(1, 2)
    """)
    assert verdict.outcome == Outcome.CLEAN


def test_reports_carry_edits_over_lines_and_files():
    edits = [
        Edit("/code/a.py", 2, 5, 3, 3, "g(\n  2", "é = f(\n 1)"),
        Edit("/code/b.py", 1, 1, 1, 1, "(", "x + y"),
        Edit("/code/b.py", 1, 6, 1, 6, ")", "x + y"),
    ]
    finding = Finding(MIXED_OPERANDS, "", Label("/code/a.py", 2, "here", "é = f("), "do so", edits=edits)
    verdict = Verdict([finding, replace(finding, edits=[])], root="/code")
    shown = "\n".join(line.plain for line in verdict_lines(verdict))
    assert "2 - é = f(\n3 -  1)\n2 + é = g(\n3 +   2)\n ::: /code/b.py\n  |\n1 - x + y\n1 + (x + y)\n" in shown
    assert "<del>2 - é = f(</del><del>3 -  1)</del><ins>2 + é = g(</ins><ins>3 +   2)</ins></pre>" in as_html(verdict)
    assert json.loads(as_json(verdict))["findings"][0]["edits"][0] == {
        "file": "/code/a.py",
        "line": 2,
        "column": 5,
        "end_line": 3,
        "end_column": 3,
        "replacement": "g(\n  2",
    }
    with_edits, without = json.loads(as_sarif(verdict))["runs"][0]["results"]
    first, second = with_edits["fixes"][0]["artifactChanges"]
    span = {"startLine": 2, "startColumn": 5, "endLine": 3, "endColumn": 3}
    assert first["replacements"] == [{"deletedRegion": span, "insertedContent": {"text": "g(\n  2"}}]
    assert (second["artifactLocation"]["uri"], len(second["replacements"])) == ("b.py", 2)
    assert "fixes" not in without


def test_stored_edit_becomes_a_whole_line():
    stored = {"cause": {"file": "/a.py"}, "edit": {"line": 2, "before": "é.cuda()", "after": "é = é.cuda()"}}
    edits = [Edit(**edit) for edit in migrate_edit(stored)["edits"]]
    assert apply_edits("a\né.cuda()\nb\n", edits) == "a\né = é.cuda()\nb\n"
    assert migrate_edit({"cause": None, "edit": None}) == {"cause": None}

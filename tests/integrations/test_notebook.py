"""The magic and the block, in one real IPython kernel."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest
from harness import TIMEOUT
from jupyter_client import KernelManager
from manual import snippets_of


class Output(NamedTuple):
    number: int
    error: str | None
    text: str
    value: str | None


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    with pytest.MonkeyPatch.context() as patch:
        for name in "IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR":
            patch.setenv(name, str(folder))
        patch.setenv("PYTHONPATH", str(Path(__file__).parent))
        patch.setenv("OMP_NUM_THREADS", "1")
        manager = KernelManager()
        manager.start_kernel(cwd=folder)
    client = manager.client()

    def run(source):
        messages = []
        reply = client.execute_interactive(
            textwrap.dedent(source).strip(), timeout=TIMEOUT, output_hook=messages.append
        )
        contents = [message["content"] for message in messages]
        text = "".join(
            part for content in contents for part in (content.get("text", ""), *content.get("traceback", ()))
        )
        text = re.sub(r"\x1b\[[\d;]*m", "", text)
        print(text)
        value = next((content["data"]["text/plain"] for content in contents if "data" in content), None)
        return Output(reply["content"]["execution_count"], reply["content"].get("ename"), text, value)

    try:
        client.start_channels()
        client.wait_for_ready(TIMEOUT)
        assert run("%load_ext torchsan\nimport sys\n'torch' in sys.modules").value == "False"
        run("import torch._dynamo, torchsan, snapshot\nfrom torch import nn")
        # The compiler and a first optimizer patch torch by themselves.
        run("with torch.compiler.set_stance('force_eager'): torch.compile(nn.Identity(), backend='eager')(0)")
        run("torch.optim.Adam(nn.Linear(1, 1).parameters())\nbefore = snapshot.snapshot()")
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_the_cause_is_the_cells_line(cell):
    output = cell("""
        %%torchsan --gpus 1 --into found

        stray = torch.ones(2)
        stray + torch.ones(2).cuda()
    """)
    assert output.error == "RuntimeError"
    assert "error[device/mixed-operands]" in output.text and f"--> Cell In[{output.number}]:3:9" in output.text
    assert "3 | stray = torch.ones(2)" in output.text
    assert (
        cell("[(finding.rule.id, finding.cause.line) for finding in found]").value == "[('device/mixed-operands', 3)]"
    )


def test_the_manuals_cells(cell):
    *_, output = map(cell, snippets_of("integrations.md", "ipython"))
    assert f"--> Cell In[{output.number}]:2:" in output.text


def test_the_cause_may_lie_in_an_earlier_cell(cell):
    definition = cell("""
        class Collect(nn.Module):
            def forward(self, x):
                out = torch.zeros(x.shape)
                out[:] = x
                return out
    """)
    output = cell("""
        with torchsan.watch(gpus=1) as findings:
            Collect()(torch.ones(2, device="cuda", requires_grad=True))
        findings[0].cause.source.strip()
    """)
    assert (output.error, output.value) == (None, "'out = torch.zeros(x.shape)'")
    assert f"--> Cell In[{definition.number}]:3:" in output.text


def test_a_model_stays_on_its_gpu_from_cell_to_cell(cell):
    cell("%%torchsan --gpus 2\nmodel = nn.DataParallel(nn.Linear(2, 2).cuda())")
    assert cell("model.module.weight.device.type").value == "'cpu'"
    output = cell("""
        %%torchsan --gpus 2
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(4, 2).cuda()).sum().backward()
        optimizer.step()
        model.module.weight.grad.device.type
    """)
    assert output.value == "'cuda'" and "clean after 1 optimizer step" in output.text


def test_ranks_that_hang_are_ended(cell):
    output = cell("""
        %%torchsan --gpus 2
        import os, torch.distributed as dist
        def work(rank):
            torch.cuda.set_device(rank)
            dist.init_process_group("nccl", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            if rank == 0:
                dist.barrier()
            dist.all_reduce(torch.ones(1).cuda())
        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """)
    assert "error[collective/mismatch]" in output.text and f"--> Cell In[{output.number}]:6:" in output.text
    assert f"waiting in `barrier()` at Cell In[{output.number}]:7" in output.text


@pytest.mark.parametrize(
    ("line", "text"), [("--gpus two", "whole number"), ("--gpu", "usage: %%torchsan"), ("--ignore devise", "`device`")]
)
def test_bad_options_run_nothing(cell, line, text):
    output = cell(f"%%torchsan {line}\nprint('it ran')")
    assert output.error == "UsageError" and text in output.text and "it ran" not in output.text


def test_leaving_restores_torch(cell):
    output = cell("""
        %%torchsan --gpus 2
        import torch.distributed as dist
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        torch.set_default_device("cuda")
        net = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.Dropout()))
        with torch.autocast("cuda"):
            torch.compile(net, backend="eager")(torch.ones(4, 2)).sum().backward()
        dist.destroy_process_group()
        net.module(torch.ones(1, 2))
        len(snapshot.differences(before)) > 100
    """)
    assert (output.error, output.value) == (None, "True")
    assert cell("print(snapshot.differences(before))").text == "[]\n"

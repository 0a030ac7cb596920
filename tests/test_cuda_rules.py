"""What CUDA allows and refuses. The same table runs on a real GPU where there is one."""

import gc
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.profiler import ProfilerActivity

from torchsan.checkup.cuda_rules import cuda_rules
from torchsan.checkup.cuda_rules import evaluate as run

pytestmark = [pytest.mark.usefixtures("any_gpu"), pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("rule", cuda_rules(), ids=lambda rule: rule.code)
def test_rule_holds(rule):
    holds, outcome = rule.try_out()
    assert holds, outcome


def test_missing_gpu_can_be_named_but_not_used():
    missing = torch.device("cuda", 99)
    with pytest.raises(torch.AcceleratorError, match="CUDA error: invalid device ordinal"):
        torch.zeros(1, device=missing)
    with pytest.raises(AssertionError, match="Invalid device id"):
        torch.cuda.get_device_properties(missing)


def test_scatter_under_a_function_mode():
    with torch.overrides.BaseTorchFunctionMode():
        (share,) = nn.parallel.scatter(torch.ones(2), [0])
    assert share.is_cuda


def test_live_memory_is_counted_in_blocks_of_512_bytes():
    gc.collect()
    before, tensor = torch.cuda.memory_allocated(), torch.ones(129, device="cuda")
    assert torch.cuda.memory_allocated() - before == 1024
    del tensor
    assert torch.cuda.memory_allocated() == before


def test_tensor_prints_its_device():
    assert repr(torch.ones(2).cuda()) == "tensor([1., 1.], device='cuda:0')"


def test_a_move_copies():
    array = np.ones(2, dtype="float32")
    on_gpu = torch.as_tensor(array, device="cuda")
    array[:] = 0
    assert on_gpu.tolist() == [1, 1]
    assert on_gpu.cuda() is on_gpu


def test_gradients_travel_back_across_devices():
    weight, seen = torch.ones(2, requires_grad=True), []
    weight.register_hook(lambda gradient: seen.append(gradient.device.type))
    collected = torch.zeros(2)
    collected[:] = weight.cuda() * 3
    collected.sum().backward()
    assert (seen, weight.grad.device.type, weight.grad.tolist()) == (["cpu"], "cpu", [3, 3])


@pytest.mark.parametrize(("map_location", "expected"), [(None, "cuda:0"), ("cpu", "cpu"), ({"cuda:0": "cpu"}, "cpu")])
def test_checkpoint_remembers_its_device(map_location, expected):
    file = io.BytesIO()
    torch.save(torch.arange(3, device="cuda"), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location=map_location)
    assert (str(loaded.device), loaded.tolist()) == (expected, [0, 1, 2])


def test_gpu_has_a_random_stream_of_its_own():
    torch.manual_seed(0)
    on_gpu, then_on_cpu = torch.rand(4, device="cuda"), torch.rand(4)
    torch.manual_seed(0)
    assert torch.equal(torch.rand(4), then_on_cpu)
    assert torch.equal(torch.rand(4, device="cuda"), on_gpu)
    assert not torch.equal(on_gpu.cpu(), then_on_cpu)


def test_random_state_is_a_seed_and_an_offset():
    state, ones = torch.cuda.get_rng_state(), torch.ones(64, device="cuda")
    first, second = F.dropout(ones), F.dropout(ones)
    torch.cuda.set_rng_state(state)
    assert len(state) == 16
    assert torch.equal(F.dropout(ones), first)
    assert not torch.equal(first, second)


def sees_an_update(device, before, after):
    weight, batch = torch.ones(1, 1, device=device, requires_grad=True), torch.ones(1, 1, device=device)
    with torch.autocast(device, torch.bfloat16):
        with before(device):
            F.linear(batch, weight)
        weight.data.add_(1)
        with after(device):
            output = F.linear(batch, weight)
    with torch.autocast(device, torch.bfloat16):
        return output.item(), output.requires_grad, F.linear(batch, weight).item()


BLOCKS = {
    "nested": lambda device: torch.autocast(device, torch.bfloat16),
    "no_cache": lambda device: torch.autocast(device, torch.bfloat16, cache_enabled=False),
    "no_grad": lambda device: torch.no_grad(),
    "inference": lambda device: torch.inference_mode(),
}


@pytest.mark.parametrize("after", BLOCKS)
@pytest.mark.parametrize("before", BLOCKS)
def test_autocast_keeps_a_weights_cast_as_the_cpus_does(before, after):
    assert sees_an_update("cuda", BLOCKS[before], BLOCKS[after]) == sees_an_update("cpu", BLOCKS[before], BLOCKS[after])


def test_compiled_code_casts_weights_anew():
    layer, batch = nn.Linear(1, 1).cuda(), torch.ones(1, 1, device="cuda")
    compiled = torch.compile(layer)
    with torch.autocast("cuda", torch.bfloat16):
        before = compiled(batch).item()
        layer.bias.data.add_(1)
        assert compiled(batch).item() > before


def test_cpu_autocast_leaves_gpu_tensors_alone():
    with torch.autocast("cpu"):
        assert (run("g @ g").dtype, run("c @ c").dtype) == (torch.float32, torch.bfloat16)


def test_attention_runs_whichever_backend_is_chosen():
    query = torch.randn(1, 2, 8, 16, device="cuda").half()
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert F.scaled_dot_product_attention(query, query, query, dropout_p=0.1).dtype == torch.float16


def test_jagged_tensor():
    assert run(
        "nn.Linear(3, 3).cuda()(torch.nested.nested_tensor([c, c[:2]], layout=torch.jagged, device='cuda'))"
    ).is_cuda


def test_higher_order_operator():
    query = torch.randn(1, 2, 16, 16, device="cuda")
    assert flex_attention(query, query, query).is_cuda


def test_gradient_stays_behind_when_data_is_offloaded():
    weight = nn.Parameter(torch.ones(2, device="cuda"))
    weight.sum().backward()
    weight.data = weight.data.cpu()
    assert (weight.is_cuda, weight.grad.is_cuda) == (False, True)


def test_tensor_subclass_with_the_legacy_constructor():
    class Marked(torch.Tensor):
        pass

    assert type(Marked(2, 3)) is Marked


def test_profiler_is_quiet(capfd):
    with torch.profiler.profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profile:
        run("g @ g")
    assert "aten::mm" in profile.key_averages().table(sort_by="cuda_time_total")
    assert "Failed to record" not in capfd.readouterr().err


def test_streams_nest():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side != torch.cuda.default_stream()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


def test_pinned_memory():
    assert not torch.ones(1).is_pinned()
    assert torch.ones(1).pin_memory().is_pinned()
    assert torch.ones(1, pin_memory=True).is_pinned()
    assert not (torch.ones(1).pin_memory() + 1).is_pinned()

"""What CUDA allows and refuses. The same table runs on a real GPU where there is one."""

import copy
import gc
import io
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import flex_attention
from torch.profiler import ProfilerActivity

pytestmark = [pytest.mark.usefixtures("any_gpu"), pytest.mark.filterwarnings("ignore")]
TWO_DEVICES = "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!"


def run(code):
    c, g = torch.rand(3, 3), torch.rand(3, 3, device="cuda")
    names = {"torch": torch, "F": F, "nn": nn, "np": np, "copy": copy, "c": c, "g": g}
    names["causal_lower_right"] = causal_lower_right
    names |= {"ci": torch.tensor([0, 2]), "gi": torch.tensor([0, 2], device="cuda"), "scalar": torch.tensor(2.0)}
    *setup, last = code.split("; ")
    exec("\n".join(setup), names)
    return eval(last, names)


ON_GPU = [
    "g + scalar",
    "scalar * g",
    "g > scalar",
    "torch.where(g > 0, g, scalar)",
    "torch.where(torch.tensor(True), g, g)",
    "g.masked_fill(g > 0, scalar)",
    "g.fill_(scalar)",
    "g[ci]",
    "g[c > 0.5]",
    "g[[0, 1]]",
    "g[ci] = g[:2] + 1; g",
    "g[gi] = scalar; g",
    "g[0] = c[0]; g",
    "g.copy_(c)",
    "c.to(0)",
    "c.to(g)",
    "c.type_as(g)",
    "c.type('torch.cuda.FloatTensor')",
    "g.new_zeros(2)",
    "g.new_tensor([1])",
    "g.new(2)",
    "torch.zeros(2, device=0)",
    "torch.zeros(2, device=torch.device(0))",
    "torch.zeros_like(c, device='cuda')",
    "torch.tensor(g)",
    "torch.as_tensor(np.ones(2), device='cuda')",
    "torch.cuda.FloatTensor(2)",
    "torch.normal(g, g)",
    "F.one_hot(gi)",
    "torch.linalg.matrix_rank(g[:0])",
    "g.to_sparse().coalesce().indices()",
    "torch.sparse_coo_tensor(ci[None], g[0, :2])",
    "copy.deepcopy(g)",
    "g.new().set_(g.untyped_storage())",
    "g.set_()",
    "torch.ops.aten.zeros.default([2], device=torch.device('cuda'))",
    "torch._foreach_add([g, c], [g, c])[0]",
    "F.ctc_loss(g.log_softmax(1)[:, None], torch.tensor([[1]]), torch.tensor([3]), torch.tensor([1]))",
    "torch.func.grad(lambda x: (x * g).sum())(g)",
    "torch.vmap(torch.dot)(g, g)",
    "torch.from_dlpack(g) + g",
    "torch.from_dlpack(torch.to_dlpack(g)) + g",
    "torch.autograd.functional.jacobian(torch.sin, g[0], vectorize=True)",
    "F.interpolate(g[None, None].half(), scale_factor=0.5, mode='bilinear', antialias=True)",
    "F.multi_margin_loss(g[:2].half(), gi)",
    "F.batch_norm(g.bfloat16(), g[0], g[1], g[0].bfloat16(), g[1].bfloat16(), training=True)",
    "layer = nn.LazyLinear(2).cuda(); layer(g)",
    "(g > 0).trace()",
    "torch.linalg.svd(g, driver='gesvd').S",
    "torch.mm(g.half(), g.half(), out_dtype=torch.float32) @ g",
    "torch.func.functionalize(lambda x: x + torch.ones(3, device=x.device))(g)",
    "torch.jit.script(nn.TransformerEncoderLayer(3, 1, 4).cuda())(g)",
    "q = g.new_ones(1, 1, 4, 8).half(); F.scaled_dot_product_attention(q[:, :, 2:], q, q, causal_lower_right(2, 4))",
]
ON_CPU = [
    "c[0] = g[0]; c",
    "c[gi[0]]",
    "g.cpu()",
    "g.type(torch.FloatTensor)",
    "torch.zeros_like(g, device='cpu')",
    "torch.tensor([g[0, 0], g[0, 1]])",
    "torch.full((2,), g[0, 0])",
    "torch.from_numpy(g.numpy(force=True))",
    "torch._foreach_add([g, c], [g, c])[1]",
    "nn.utils.rnn.pack_padded_sequence(g, torch.tensor([3, 2, 1])).batch_sizes",
    "torch.cuda.get_rng_state()",
    "state = torch.get_rng_state(); g + g; state.share_memory_()",
    "state = torch.get_rng_state(); g + g; copy.deepcopy(state); state",
    "state = torch.get_rng_state(); g + g; copy.deepcopy(state)",
    "g.untyped_storage().cpu()",
]
REFUSED = {
    "g + c": TWO_DEVICES,
    "g + torch.ones(1)": TWO_DEVICES,
    "scalar.add_(g.sum())": TWO_DEVICES,
    "c + g.sum()": TWO_DEVICES,
    "torch.where(c > 0, g, g)": TWO_DEVICES,
    "torch._foreach_add_([g], [c])": TWO_DEVICES,
    "g[gi] = c[:2]; g": TWO_DEVICES,
    "g @ c": (
        "but got mat2 is on cpu, different from other tensors on cuda:0 (when checking "
        "argument in method wrapper_CUDA_mm)"
    ),
    "torch.cat([g, c])": "got tensors is on cpu, different from other tensors on cuda:0",
    "torch.stack([g.sum(), scalar])": "wrapper_CUDA_cat",
    "F.embedding(ci, g)": (
        "got index is on cpu, different from other tensors on cuda:0 (when checking argument in "
        "method wrapper_CUDA__index_select)"
    ),
    "F.cross_entropy(g[:2], ci)": "wrapper_CUDA_nll_loss_forward",
    "c[gi]": "indices should be either on cpu or on the same device as the indexed tensor (cpu)",
    "g.masked_fill(c > 0, 0)": (
        "expected self and mask to be on the same device, but got mask on cpu and self on cuda:0"
    ),
    "F.conv1d(g[None], c[:, :, None])": (
        "Input type (torch.cuda.FloatTensor) and weight type (torch.FloatTensor) should be the same"
    ),
    "nn.GRU(3, 3).cuda()(g, c[:1])": (
        "Input and hidden tensors are not at the same device, found input tensor at cuda:0 and hidden tensor at cpu"
    ),
    "nn.utils.rnn.pack_padded_sequence(g[:, :2], gi + 1, enforce_sorted=True)": (
        "'lengths' argument should be a 1D CPU int64 tensor, but got 1D cuda:0 Long tensor"
    ),
    "g.tensor_split(gi)": "tensor_split expected tensor_indices_or_sections to be on cpu, but it's on cuda:0",
    "torch.rand(1, device='cuda', generator=torch.Generator())": (
        "Expected a 'cuda' device type for generator but found 'cpu'"
    ),
    "torch.rand(1, generator=torch.Generator('cuda'))": "Expected a 'cpu' device type for generator but found 'cuda'",
    "g.pin_memory()": "cannot pin 'torch.cuda.FloatTensor' only dense CPU tensors can be pinned",
    "torch.zeros(1, device='cuda', pin_memory=True)": "Only dense CPU tensors can be pinned",
    "g.grad = c; g": "attempting to assign a gradient with device type 'cpu' to a tensor with device type 'cuda'",
    "torch.histogram(g)": "Could not run 'aten::histogram.bin_ct' with arguments from the 'CUDA' backend",
    "F.max_pool2d(g.long()[None], 2)": "not implemented for 'Long'",
    "torch.autocast('cuda')(F.binary_cross_entropy)(g, g)": "are unsafe to autocast",
    "nn.GRU(3, 3).cuda().eval()(g)[0].sum().backward()": "cudnn RNN backward can only be called in training mode",
    "g.long() @ g.long()": "\"addmm_cuda\" not implemented for 'Long'",
}


@pytest.mark.parametrize("code", ON_GPU)
def test_result_is_on_the_gpu(code):
    assert run(code).device == torch.device("cuda:0")


@pytest.mark.parametrize("code", ON_CPU)
def test_result_is_on_the_cpu(code):
    assert run(code).device == torch.device("cpu")


@pytest.mark.parametrize(("code", "text"), REFUSED.items(), ids=REFUSED)
def test_refused_in_cudas_words(code, text):
    with pytest.raises(RuntimeError, match=re.escape(text)):
        run(code)


@pytest.mark.parametrize("code", ["g.numpy()", "np.asarray(g)", "np.mean([g.sum()])", "g.requires_grad_().numpy()"])
def test_numpy_is_refused_with_a_type_error(code):
    with pytest.raises(TypeError, match="can't convert cuda:0 device type tensor to numpy"):
        run(code)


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


@pytest.mark.parametrize(
    ("code", "dtype"),
    [
        ("g @ g", torch.bfloat16),
        ("c @ c", torch.float32),
        ("g.double() @ g.double()", torch.float64),
        ("(g @ g).softmax(0)", torch.float32),
        ("(g @ g).sum(dtype=torch.bfloat16)", torch.bfloat16),
        ("torch.addcmul(g @ g, g, g)", torch.float32),
        ("nn.LSTM(3, 3).cuda()(g)[0]", torch.float16),
        ("F.scaled_dot_product_attention(g[None, None], g[None, None], g[None, None])", torch.bfloat16),
    ],
)
def test_autocast_dtype(code, dtype):
    with torch.autocast("cuda", torch.bfloat16):
        assert run(code).dtype == dtype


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

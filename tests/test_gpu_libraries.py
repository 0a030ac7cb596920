"""Libraries and operators that exist for GPUs only."""

import contextlib
import importlib.util
import itertools
import sys
from unittest import mock

import pytest
import torch
from harness import marked_lines, watched

from torchsan.findings import Outcome

without_flash_attn = pytest.mark.skipif(bool(importlib.util.find_spec("flash_attn")), reason="flash-attn is installed")


def by_definition(q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """One query at a time, as flash-attn's manual words it."""
    output, shift = torch.zeros(q.shape), k.size(1) - q.size(1)
    for row, at, head in itertools.product(*map(range, q.shape[:3])):
        left, right = (torch.inf if size < 0 else size for size in window_size)
        seen = [j for j in range(k.size(1)) if at + shift - left <= j <= at + shift + (0 if causal else right)]
        shared = head // (q.size(2) // k.size(2))
        scores = k[row, seen, shared] @ q[row, at, head] / q.size(3) ** 0.5
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        if alibi_slopes is not None:
            scores -= alibi_slopes[head].item() * (torch.tensor(seen) - at - shift).abs()
        output[row, at, head] = scores.softmax(0) @ v[row, seen, shared]
    return output


@pytest.mark.parametrize("queries", [2, 4, 6])
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window_size": (1, 2)}, {"softcap": 0.5}, {"alibi_slopes": [0.1, 1, 2, 3]}]
)
def test_flash_attention_has_the_librarys_values(two_gpus, queries, options):
    from flash_attn import flash_attn_kvpacked_func

    torch.manual_seed(0)
    options = {name: torch.tensor(v).cuda() if type(v) is list else v for name, v in options.items()}
    q, kv = torch.randn(2, queries, 4, 8).half(), torch.randn(2, 4, 2, 2, 8).half()
    output = flash_attn_kvpacked_func(q.cuda(), kv.cuda(), **options)
    assert (output.device.type, output.dtype) == ("cuda", torch.float16)
    expected = by_definition(q.float(), *kv.float().unbind(2), **options)
    torch.testing.assert_close(output.cpu().float(), expected, atol=2e-3, rtol=0)


@without_flash_attn
def test_packed_sequences_attend_only_to_themselves(two_gpus):
    from flash_attn.bert_padding import pad_input, unpad_input
    from flash_attn.flash_attn_interface import flash_attn_qkvpacked_func, flash_attn_varlen_qkvpacked_func

    qkv, mask = torch.randn(2, 3, 3, 2, 8).cuda().bfloat16(), torch.tensor([[1, 1, 0], [1, 1, 1]]).cuda()
    packed, indices, ends, longest, _ = unpad_input(qkv, mask)
    output = pad_input(flash_attn_varlen_qkvpacked_func(packed, ends, longest, causal=True), indices, 2, 3)
    torch.testing.assert_close(output, flash_attn_qkvpacked_func(qkv, causal=True) * mask[..., None, None])
    with pytest.raises(RuntimeError, match="only support fp16 and bf16"):
        flash_attn_qkvpacked_func(qkv.float())


def test_flash_attention_trains_with_a_note(check, tmp_path):
    verdict = check("""
        from flash_attn import flash_attn_qkvpacked_func
        layer = nn.Linear(8, 24).cuda()
        optimizer = torch.optim.SGD(layer.parameters())
        with torch.autocast("cuda"):
            qkv = layer(torch.ones(2, 5, 8).cuda()).view(2, 5, 3, 1, 8)
            output = flash_attn_qkvpacked_func(qkv, dropout_p=0.1)  # cause
        output.sum().backward()
        optimizer.step()
    """)
    (note,) = verdict.findings
    assert (verdict.outcome, note.rule.id) == (Outcome.CLEAN, "portability/library-stood-in")
    assert {note.cause.line} == marked_lines(tmp_path / "train.py")


@without_flash_attn
def test_script_that_can_do_without_flash_attn_is_not_given_it(two_gpus):
    assert importlib.util.find_spec("flash_attn") is None
    try:
        import flash_attn
    except ImportError:
        flash_attn = None
    assert flash_attn is None


@without_flash_attn
@pytest.mark.parametrize("line", ["import flash_attn.layers.rotary", "from flash_attn import something_else"])
def test_rest_of_flash_attn_is_unsupported(check, line):
    assert check(line).outcome == Outcome.UNSUPPORTED


def test_installed_flash_attn_keeps_its_other_modules(two_gpus, tmp_path, monkeypatch):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn" / "__init__.py").write_text("import flash_attn_2_cuda")
    (tmp_path / "flash_attn" / "own.py").write_text("from flash_attn.flash_attn_interface import flash_attn_func")
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.util.find_spec("flash_attn") is not None
    assert (
        importlib.import_module("flash_attn.own").flash_attn_func.__module__ == "torchsan.virtual.libraries.flash_attn"
    )


def test_custom_operator_runs_the_kernel_of_its_operands_device(two_gpus):
    @torch.library.custom_op("torchsan_tests::scaled", mutates_args=(), device_types="cuda")
    def scaled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    scaled.register_autograd(lambda context, gradient: gradient * 2)
    x = torch.ones(1, device="cuda:1", requires_grad=True)
    scaled(x).backward()
    assert (scaled(x).device, scaled(x).item(), x.grad.item()) == (x.device, 2, 2)
    with pytest.raises((NotImplementedError, RuntimeError), match=r"CPU|cpu"):
        scaled(torch.ones(1))
    scaled.register_kernel("cpu")(lambda x: x * 3)
    assert (scaled(torch.ones(1)).item(), scaled(x).item()) == (3, 2)


def test_attention_with_no_backend_says_why(check):
    (finding,) = check("""
        from torch.nn.attention import SDPBackend, sdpa_kernel
        q = torch.ones(1, 1, 4, 8).cuda()
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            with torch.autocast("cuda"):
                F.scaled_dot_product_attention(q, q, q)
            F.scaled_dot_product_attention(q, q, q)
    """).findings
    assert (finding.rule.id, finding.cause.line) == ("portability/no-attention-backend", 7)
    assert finding.notes == ["the flash backend has no kernel for torch.float32"]


def test_answers_are_those_of_one_gpu_model(two_gpus):
    cuda, half = torch.backends.cuda, torch.ones(1, 1, 4, 8).cuda().half()
    assert "A100" in torch.cuda.get_device_name()
    assert torch.cuda.get_device_capability() == (8, 0)
    assert torch.cuda.is_bf16_supported(including_emulation=False) and torch.cuda.is_tf32_supported()
    assert torch.backends.cudnn.version() > 90000 and torch.cuda.nccl.version() > (2, 20)
    assert cuda.is_flash_attention_available()
    for query, has_flash in (half, True), (half.float(), False):
        call = cuda.SDPAParams(query, query, query, None, 0.0, True, False)
        assert (cuda.can_use_flash_attention(call), cuda.can_use_efficient_attention(call)) == (has_flash, True)


@pytest.mark.parametrize("is_loaded_first", [False, True])
def test_operator_of_an_extension_keeps_the_device_and_follows_autocast(tmp_path, monkeypatch, is_loaded_first):
    def product(left, right):
        assert left.dtype == right.dtype == torch.float32
        return left * right

    def load(path):
        library.define("product(Tensor left, Tensor right) -> Tensor")
        library.impl("product", product, "CPU")
        library.impl("product", torch.library.fallthrough_kernel, "AutocastCUDA")  # C++ sees no CUDA tensor to cast.

    library = torch.library.Library("boxes", "DEF")
    monkeypatch.setitem(sys.modules, "boxes", None)
    monkeypatch.setattr(torch.ops, "loaded_libraries", set())
    with contextlib.ExitStack() as stack:
        stack.callback(library._destroy)
        for loads in (is_loaded_first, not is_loaded_first):
            if loads:
                with mock.patch("ctypes.CDLL", load):
                    torch.ops.load_library("boxes.so")
            else:
                stack.enter_context(watched(tmp_path, 1))
        with torch.autocast("cuda"):
            result = torch.ops.boxes.product(torch.full([2], 2.0).half().cuda(), torch.full([2], 3.0).cuda())
        assert (result.is_cuda, result.dtype, result.tolist()) == (True, torch.float16, [6, 6])

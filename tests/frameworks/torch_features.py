"""Parts of torch and torchmetrics that reach past plain operators. Each must give what it gives on the CPU."""

import json

import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function, schedule
from torch.utils import checkpoint


def new_model(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).to(device), torch.randn(6, 4).to(device)


def activation_checkpointing(device):
    model, x = new_model(device)
    noisy, gradients = nn.Sequential(model, nn.Dropout()), []
    policy = [torch.ops.aten.addmm.default]
    for run in (
        noisy,
        lambda x: checkpoint.checkpoint(noisy, x, use_reentrant=True),
        lambda x: checkpoint.checkpoint(noisy, x, use_reentrant=False),
        lambda x: checkpoint.checkpoint(
            noisy, x, use_reentrant=False, context_fn=lambda: checkpoint.create_selective_checkpoint_contexts(policy)
        ),
    ):
        torch.manual_seed(1)
        x = x.detach().requires_grad_()
        with torch.autocast(device, torch.bfloat16):
            loss = run(x).square().sum()
        loss.backward()
        gradients.append(x.grad)
    assert all(torch.equal(gradient, gradients[0]) for gradient in gradients)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        loss = model(x).square().sum()
    return torch.autograd.grad(loss, x)


def function_transforms(device):
    model, x = new_model(device)
    weights = dict(model.named_parameters())

    def loss(weights, row):
        return torch.func.functional_call(model, weights, row).logsumexp(0)

    per_sample = torch.vmap(torch.func.grad(loss), (None, 0))(weights, x)
    stacked, _ = torch.func.stack_module_state([model, model])
    return (
        *per_sample.values(),
        torch.vmap(loss, (0, None))(stacked, x[0]),
        torch.func.hessian(lambda row: loss(weights, row))(x[0]),
        torch.func.jacfwd(model)(x[0]),
        *torch.func.jvp(model, (x,), (torch.ones_like(x),)),
        torch.func.functionalize(lambda x: x.clone().add_(torch.ones(4, device=x.device)))(x),
    )


def sparse_embeddings(device):
    torch.manual_seed(0)
    table = nn.EmbeddingBag(9, 4, sparse=True).to(device)
    for optimizer in torch.optim.SparseAdam(table.parameters()), torch.optim.Adagrad(table.parameters()):
        optimizer.zero_grad()
        table(torch.tensor([[1, 2], [2, 5]], device=device)).square().sum().backward()
        optimizer.step()
    return [table.weight]


class Cube(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(context, gradient):
        return 3 * context.saved_tensors[0] ** 2 * gradient


@torch.library.custom_op("torchsan_example::sine", mutates_args=())
def sine(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy(force=True).copy()).to(x.device).sin()


sine.register_autograd(
    lambda context, gradient: gradient * context.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def custom_operators(device):
    model, x = new_model(device)
    with torch.autocast("cuda"):
        assert Cube.apply(model(x)).dtype == torch.float32
    sine(Cube.apply(model(x))).sum().backward()
    return [weight.grad for weight in model.parameters()]


def profilers(device):
    model, x = new_model(device)
    options = {"record_shapes": True, "profile_memory": True, "with_flops": True, "with_stack": True}
    activities, plan = [ProfilerActivity.CPU, ProfilerActivity.CUDA], schedule(wait=0, warmup=1, active=1, repeat=1)
    with profile(activities=activities, schedule=plan, **options) as profiler:
        for _ in range(2):
            with record_function("step"), torch.cuda.nvtx.range("step"):
                model(x).sum().backward()
            profiler.step()
    profiler.export_chrome_trace("trace.json")
    with open("trace.json") as trace:
        assert any(event["name"] == "step" for event in json.load(trace)["traceEvents"])
    with torch.cuda.profiler.profile(), torch.autograd.profiler.emit_nvtx():
        return [model(x)]


def metrics(device):
    model, x = new_model(device)
    scores, labels, task = model(x).detach(), torch.arange(6, device=device) % 3, ("multiclass",)
    kinds = torchmetrics.F1Score, torchmetrics.AUROC, torchmetrics.ConfusionMatrix, torchmetrics.CalibrationError
    collection = torchmetrics.MetricCollection([kind(*task, num_classes=3) for kind in kinds]).to(device)
    mean, correlation = torchmetrics.MeanMetric().to(device), torchmetrics.SpearmanCorrCoef().to(device)
    collection(scores, labels)
    mean.update(F.cross_entropy(scores, labels).item())
    return *collection.compute().values(), mean.compute(), correlation(scores[:, 0], scores[:, 1])


for part in activation_checkpointing, function_transforms, sparse_embeddings, custom_operators, profilers, metrics:
    on_gpu = part("cuda")
    assert all(tensor.is_cuda for tensor in on_gpu)
    torch.testing.assert_close(on_gpu, part("cpu"), check_device=False)
    print(f"<{part.__name__} ran>")

"""Mixed precision gives each op CUDA's dtype, leaves CPU tensors alone, and trains with a fused optimizer.

gpus: 1
"""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Cube(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, x):
        assert x.dtype == torch.float32
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


torch.manual_seed(0)
fc = nn.Linear(8, 8).cuda()
x = torch.randn(4, 8, device="cuda")
with torch.cuda.amp.autocast():
    h = fc(x)
    assert h.dtype == h.relu().dtype == torch.float16
    assert h.softmax(1).dtype == h.sum().dtype == F.layer_norm(h, (8,)).dtype == torch.float32
    assert (x.double() @ x.double().T).dtype == torch.float64
    assert (x.cpu() @ x.cpu().T).dtype == torch.float32
    with torch.autocast("cuda", enabled=False):
        assert fc(x).dtype == torch.float32
with torch.autocast("cpu", dtype=torch.bfloat16):
    assert fc(x).dtype == torch.float32
with torch.autocast("cuda", dtype=torch.bfloat16):
    q = fc(x).view(1, 1, 4, 8)
    assert F.scaled_dot_product_attention(q, q, q, is_causal=True).dtype == torch.bfloat16

opt = torch.optim.AdamW(fc.parameters(), fused=True)
scaler = torch.cuda.amp.GradScaler(init_scale=64.0)
for _ in range(4):
    with torch.autocast("cuda"):
        loss = F.mse_loss(Cube.apply(fc(x)), x)
    opt.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(opt)
    scaler.update()
assert fc.weight.grad.dtype == torch.float32 and opt.state[fc.weight]["step"].is_cuda

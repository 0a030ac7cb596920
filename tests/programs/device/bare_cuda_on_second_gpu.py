"""The run uses the second GPU, but the sampling noise goes to the current one through a bare .cuda().

rule: device/mixed-operands
gpus: 2
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F

FIXED = "--fixed" in sys.argv

CONFIG = dict(gpu=1, latent=3, lr=1e-3)


class VAE(nn.Module):
    def __init__(self, latent):
        super().__init__()
        self.enc = nn.Linear(12, 2 * latent)
        self.dec = nn.Linear(latent, 12)

    def forward(self, x):
        mu, logvar = self.enc(x).chunk(2, -1)
        eps = torch.FloatTensor(mu.size()).normal_()
        eps = eps.cuda()  # cause
        z = eps.mul(logvar.mul(0.5).exp()).add(mu)
        return self.dec(z), -0.5 * (1 + logvar - mu**2 - logvar.exp()).mean()


torch.manual_seed(0)
if FIXED:
    torch.cuda.set_device(CONFIG["gpu"])
vae = VAE(CONFIG["latent"]).cuda(CONFIG["gpu"])
opt = torch.optim.Adam(vae.parameters(), CONFIG["lr"])
for batch in torch.rand(3, 8, 12):
    batch = batch.cuda(CONFIG["gpu"])
    recon, kl = vae(batch)
    opt.zero_grad()
    (F.mse_loss(recon, batch) + kl).backward()
    opt.step()
print(kl.item())

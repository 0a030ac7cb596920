import os

import torch

library, exact = torch.library.Library("aten", "IMPL"), torch.library.get_kernel("aten::tanh", "CPU")
if "FAULTY" in os.environ:
    factors = {torch.float32: 1.01, torch.float64: 1}
    library.impl("tanh", lambda keys, x: exact.call_boxed(keys, x) * factors[x.dtype], "CPU", with_keyset=True)
torch.manual_seed(0)
model = torch.nn.Linear(3, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.utils.data.DataLoader(torch.randn(6, 3), batch_size=2):
    optimizer.zero_grad()
    (model(batch).tanh() - batch.max()).square().mean().backward()
    optimizer.step()

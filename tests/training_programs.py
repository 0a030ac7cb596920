"""Programs with one mistake each, which `OK` mends, and correct ones that look like them."""

SETUP = """
import copy, random
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import CosineAnnealingLR, StepLR
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, get_worker_info
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
def net(*middle, out=4):
    return nn.Sequential(nn.Linear(6, 12), *middle, nn.Tanh(), nn.Linear(12, out)).to(device)
def batches(count=6):
    for _ in range(count):
        x = torch.randn(8, 6, device=device)
        yield x, x[:, :4].argmax(1)
def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
def fit(model, optimizer=None, data=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=0.01)
    for x, y in batches() if data is None else data:
        update(optimizer, F.cross_entropy(model(x.to(device)), y.to(device)))
def fit_text(model):
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=0.01)
    for _ in range(4):
        text = torch.randint(9, (4, 11), device=device)
        update(optimizer, F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten()))
model = net()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
"""

MISTAKES = {
    "not-optimized": """
        optimizer = torch.optim.SGD((model if OK else model[0]).parameters(), lr=0.1)  # cause
        fit(model, optimizer)
    """,
    "not-optimized built in forward": """
        class Model(nn.Module):
            def forward(self, x):
                layer = head if OK else nn.Linear(4, 4).to(device)  # cause
                return layer(model(x))
        head = nn.Linear(4, 4).to(device).requires_grad_(False)
        fit(Model(), optimizer)
    """,
    "replaced-parameter": """
        model[2] = nn.Linear(12, 4).to(device)  # cause
        fit(model, None if OK else optimizer)
    """,
    "never-steps": """
        for x, y in batches():
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()  # cause
            optimizer.step() if OK else optimizer.step
    """,
    "never-steps second": """
        body, head = (torch.optim.SGD(layer.parameters(), lr=0.1) for layer in model[::2])
        for x, y in batches():
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()  # cause
            body.step()
            OK and head.step()
    """,
    "gradients-not-cleared": """
        for x, y in batches():
            F.cross_entropy(model(x), y).backward()  # cause
            optimizer.step()
            OK and optimizer.zero_grad()
    """,
    "gradients-not-cleared by hand": """
        del optimizer
        for x, y in batches():
            F.cross_entropy(model(x), y).backward()  # cause
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad
                OK and weight.grad.data.zero_()
    """,
    "gradients-dropped": """
        for step, (x, y) in enumerate(batches(16)):
            if step % 4 == 0 or not OK:
                optimizer.zero_grad()  # cause
            F.cross_entropy(model(x), y).backward()
            if step % 4 == 3:
                optimizer.step()
    """,
    "gradients-dropped before the step": """
        for x, y in batches():
            OK and model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            if not OK:
                model.zero_grad()  # cause
            optimizer.step()
    """,
    "scaled-gradients": """
        scaler = torch.amp.GradScaler(device, init_scale=1024)
        for x, y in batches():
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            clip_grad_norm_(model.parameters(), scaler.get_scale() if OK else 1.0)  # cause
            scaler.step(optimizer)
            scaler.update()
    """,
    "clip-without-effect": """
        for x, y in batches():
            update(optimizer, F.cross_entropy(model(x), y))
            clip_grad_norm_(model.parameters(), float("inf") if OK else 1.0)  # cause
    """,
    "clip-without-effect spent": """
        weights = list(model.parameters()) if OK else model.parameters()
        for x, y in batches():
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            clip_grad_norm_(weights, 1.0)  # cause
            optimizer.step()
    """,
    "gradients-underflow": """
        for x, y in batches():
            with torch.autocast(device, torch.bfloat16 if OK else torch.float16):
                loss = 1e-6 * F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()  # cause
            optimizer.step()
    """,
    "no-loss-scale": """
        for x, y in batches():
            with torch.autocast(device, torch.bfloat16 if OK else torch.float16):
                loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()  # cause
            optimizer.step()
    """,
    "wrong-loss-input": """
        for x, y in batches():
            scores = model(x)
            scores = scores if OK else F.softmax(scores, dim=1)  # cause
            update(optimizer, nn.CrossEntropyLoss()(scores, y))
    """,
    "wrong-loss-input sigmoid layer": """
        model.append(nn.Identity() if OK else nn.Sigmoid())  # cause
        for x, y in batches():
            update(optimizer, F.binary_cross_entropy_with_logits(model(x)[:, 0], (y > 1).float()))
    """,
    "wrong-loss-input raw scores": """
        for x, y in batches():
            update(optimizer, F.nll_loss(model(x).log_softmax(1) if OK else model(x), y))  # cause
    """,
    "wrong-loss-input across the batch": """
        for x, y in batches():
            scores = F.log_softmax(model(x), dim=int(OK))  # cause
            update(optimizer, F.nll_loss(scores, y))
    """,
    "broadcast-loss": """
        for x, y in batches():
            value = model(x)[:, :1]
            update(optimizer, nn.MSELoss()(value, x[:, :1] if OK else x[:, 0]))  # cause
    """,
    "broadcast-loss by hand": """
        for x, y in batches():
            error = (model(x)[:, 0] if OK else model(x)[:, :1]) - y  # cause
            update(optimizer, error.square().mean())
    """,
    "broadcast-loss in the target": """
        for x, y in batches():
            with torch.no_grad():
                target = (y[:, None] if OK else y) + 0.9 * model(-x).amax(1, keepdim=True)  # cause
            update(optimizer, F.smooth_l1_loss(model(x)[:, :1], target))
    """,
}

LOOK_ALIKES = {
    "a second run without the scaler": """
        scaler = torch.amp.GradScaler(device)
        for x, y in batches():
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()
        fit(net())
    """,
    "GAN": """
        critic, generator = net(nn.Dropout(), out=1), net(nn.BatchNorm1d(12), out=6)
        for_critic, for_generator = (torch.optim.Adam(each.parameters()) for each in (critic, generator))
        for step, (x, _) in enumerate(batches(12)):
            fakes = generator(torch.randn_like(x))
            update(for_critic, critic(fakes.detach()).mean() - critic(x).mean())
            if step % 2:
                update(for_generator, -critic(fakes).mean())
        with torch.no_grad():
            generator(x).abs().max().item()
    """,
    "sharpness-aware steps": """
        for x, y in batches():
            F.cross_entropy(model(x), y).backward()
            shifts = [0.05 * weight.grad.sign() for weight in model.parameters()]
            for sign in 1, -1:
                for weight, shift in zip(model.parameters(), shifts):
                    weight.data += sign * shift
                if sign > 0:
                    optimizer.zero_grad()
                    F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    """,
    "adversarial examples made in eval mode": """
        model = net(nn.BatchNorm1d(12))
        optimizer = torch.optim.Adam(model.parameters())
        for x, y in batches():
            F.cross_entropy(model.eval()(x.requires_grad_()), y).backward()
            update(optimizer, F.cross_entropy(model.train()(x.detach() + 0.1 * x.grad.sign()), y))
    """,
    "target network in the optimizer": """
        target = net()
        optimizer = torch.optim.Adam([*model.parameters(), *target.parameters()])
        for x, y in batches():
            update(optimizer, F.mse_loss(model(x)[:, 0], y + target(x).detach().amax(1)))
    """,
    "pretrained body left out": """
        model.load_state_dict(net().state_dict())
        model = copy.deepcopy(model)
        model[2] = nn.Linear(12, 4).to(device)
        fit(model, torch.optim.Adam(model[2].parameters()))
    """,
    "constants that belong in a loss": """
        for x, y in batches():
            value = model(x).mean()
            straight_through, top = value + (value.round() - value).detach(), value.detach()
            error = value - 0.9 * model(-x).max().detach()
            update(optimizer, straight_through + error**2 + (value - top).exp().log() + top)
    """,
    "pairs on purpose": """
        for x, y in batches():
            scores = model(x)[:, 0]
            column = scores.unsqueeze(1)
            ranking = F.relu((y[:, None] - y).sign() * (column - scores)).mean()
            update(optimizer, ranking + (model(x)[:, :1] - scores).diagonal().sum())
    """,
    "pseudo-labels and sampled predictions": """
        model = net(nn.Dropout())
        optimizer = torch.optim.Adam(model.parameters())
        for x, y in batches():
            with torch.no_grad():
                guess = model(x + 0.1).argmax(1)
                hits = (guess == y).sum()
            update(optimizer, F.cross_entropy(model(x), y) + F.cross_entropy(model(-x), guess))
        with torch.no_grad():
            x = torch.randn_like(x)
            hits = torch.stack([model(x) for _ in range(3)]).mean(0).argmax(1) == y
    """,
    "time-major text": """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.rnn = nn.Embedding(9, 6), nn.LSTM(6, 9)
            def forward(self, text):
                return self.rnn(self.embed(text))[0]
        model = Model().to(device)
        optimizer = torch.optim.Adam(model.parameters())
        for shift in 1, 1, 1, 1:
            text = torch.randint(9, (11, 4), device=device)
            update(optimizer, F.cross_entropy(model(text[:-1]).flatten(0, 1), text[1:].flatten()))
        fit(model := nn.Sequential(Model(), nn.Flatten()).to(device), None, [(text, text[:, 0])] * 4)
    """,
    "graph and batch statistics": """
        class Neighbours(nn.Module):
            def forward(self, x):
                return (x @ x.T).softmax(1) @ (x - x.mean(0))
        fit(net(nn.BatchNorm1d(12), Neighbours()))
    """,
    "a straight-through reward": """
        for x, y in batches():
            scores = model(x)
            hits, surrogate = (scores.argmax(1) == y).float().mean(), F.cross_entropy(scores, y)
            update(optimizer, hits + surrogate - surrogate.detach())
    """,
    "partial loads": """
        model.load_state_dict({key: value for key, value in net().state_dict().items() if "0." in key}, strict=False)
        state = {f"net.{key}": value for key, value in model.state_dict().items()}
        if model.load_state_dict(state, strict=False).missing_keys:
            model.load_state_dict({key[4:]: value for key, value in state.items()})
        for epoch in range(2):
            fit(model, optimizer)
            torch.save({"model": model.state_dict()}, "last.pt")
    """,
}

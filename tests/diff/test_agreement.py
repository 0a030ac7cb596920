"""Two sides are said to agree only if they ran the same steps, stayed finite alike, and made the same first update."""

import pytest
from harness import marked_lines, torchsan, write_script
from recorded import SEEDED, compare, record

from torchsan.findings import Outcome

MODEL = """
import os
is_b = "SIDE_B" in os.environ or torch.cuda.is_available()
model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.2), nn.Flatten(), nn.Linear(64, 3))
images, labels = torch.randn(64, 3, 6, 6), torch.randint(3, (64,))
"""
TRAINING = """
optimizer, steps = {optimizer}, 4
{start}
for step in range(steps):
    x, y = images[step % 4 :: 4], labels[step % 4 :: 4]
    {zero}
    loss = F.cross_entropy(model(x), y)
    {backward}
    {update}
    {end}
{after}
"""
PARTS = {
    "optimizer": "torch.optim.Adam(model.parameters(), lr=0.01)",
    "zero": "model.zero_grad()",
    "backward": "loss.backward()",
    "update": "optimizer.step()",
}
BY_HAND = {"optimizer": "None", "backward": "gradients = torch.autograd.grad(loss, list(model.parameters()))"}
SUBTRACT = "for weight, gradient in zip(model.parameters(), gradients): weight.data.sub_(gradient, alpha=RATE)"
SCALED = {"backward": "scaler.scale(loss).backward()", "update": "scaler.step(optimizer); scaler.update()"}
SPOILED = "scaler.scale(loss).backward(); model[0].weight.grad *= torch.inf if is_b and step else 1"
SETTINGS = ["mkldnn=off", "fp64", "autocast=bf16"]


def training(**parts):
    return TRAINING.format(**{"start": "", "end": "", "after": ""} | PARTS | parts)


def inference(lines):
    return "model.eval()\nwith torch.no_grad():\n" + "".join(f"    {line}\n" for line in lines.split("\n"))


def verdicts(folder, source, settings=SETTINGS):
    script = write_script(folder, MODEL + source, prelude=SEEDED)
    plain = record(folder / "a", script)
    return [compare(plain, record(folder / word, script, "env.SIDE_B=1", word)) for word in settings], script


OTHER_PROGRAMS = {
    "ascent": training(optimizer="torch.optim.Adam(model.parameters(), maximize=is_b)"),
    "a rate 10% higher": training(optimizer="torch.optim.Adam(model.parameters(), lr=0.01 + 0.001 * is_b)"),
    "another rate after a warm-up from 0": training(
        start="scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step * (1 + is_b) / 9)",
        end="scheduler.step()",
    ),
    "a second optimizer that climbs": training(
        optimizer="torch.optim.Adam(model[0].parameters())",
        start="second = torch.optim.Adam(model[5].parameters(), maximize=is_b)",
        end="second.step()",
    ),
    "an update by hand": training(**BY_HAND, update=SUBTRACT.replace("RATE", "0.1 + 0.1 * is_b")),
    "one step fewer": training(start="steps -= is_b"),
    "no update": training(update="if not is_b: optimizer.step()"),
    "a late NaN": training(backward="(loss / (not is_b or step < 3)).backward()"),
    "statistics that overflow": training(end="if is_b and step == 1: model[1].running_var.fill_(torch.inf)"),
    "a scaler that finds no scale": training(
        start="scaler = torch.amp.GradScaler('cpu', init_scale=2**-7)", **SCALED | {"backward": SPOILED}
    ),
    "a scaled prediction": inference("print((model(images) * (100 if is_b else 1))[0, 0].item())"),
    "a tiny scaled prediction": inference("print((model(images) * (1e-5 if is_b else 1e-6)).tolist())"),
    "dropout left on": inference("print(model.train(is_b)(images))"),
    "a prediction that is not finite": inference("print(model(images) / (not is_b))"),
    "no module": inference("print((images.flatten(1) @ torch.ones(108) * (1 + is_b)).numpy())"),
}


@pytest.mark.parametrize("source", OTHER_PROGRAMS.values(), ids=OTHER_PROGRAMS)
def test_another_program_is_found_in_any_precision(tmp_path, source):
    for verdict in verdicts(tmp_path, source)[0]:
        assert [finding.rule.id for finding in verdict.findings] == ["divergence/different-program"]


DOUBTFUL = {
    "momentum": training(optimizer="torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9 * is_b)"),
    "a later change of rate": training(end="if is_b and step == 1: optimizer.param_groups[0]['lr'] /= 10"),
    "gradients that pile up": training(zero="if not is_b: model.zero_grad()"),
    "weights clamped after the update": training(end="if is_b: model[5].weight.data.clamp_(-0.02, 0.02)"),
    "skipped steps": training(start="scaler = torch.amp.GradScaler('cpu')", **SCALED | {"backward": SPOILED}),
    "a scaled result after training": training(after=inference("print(model(images) * (100 if is_b else 1))")),
    "a metric that is not finite": training(end="print((loss.detach() / (not is_b or step < 2)).item())"),
    "fewer batches": inference("for x in images.split(8)[: 4 if is_b else 8]: print(model(x))"),
    "a line's late outputs": inference(
        "for n in range(140): (model[5](labels + 0.0) * (1 + 9 * is_b * (n > 135))).tolist()"
    ),
    "a result on a line of its own": inference(
        "if is_b:\n    print(model(images) * 100)\nelse:\n    print(model(images))"
    ),
}


@pytest.mark.parametrize("source", DOUBTFUL.values(), ids=DOUBTFUL)
def test_what_rounding_may_or_may_not_explain_is_not_called_agreement(tmp_path, source):
    for verdict in verdicts(tmp_path, source, SETTINGS[1:])[0]:
        assert not verdict.problems and "agree" not in verdict.headline


HONEST = {
    "a bias that batch norm cancels": training(after=inference("print(model(images).argmax(1).eq(labels).sum())")),
    "a scaler on one side": training(start="scaler = torch.amp.GradScaler('cpu', enabled=is_b)", **SCALED),
    "a fused optimizer on one side": training(optimizer="torch.optim.AdamW(model.parameters(), fused=is_b)"),
    "accumulation": training(zero="", update="if step % 2: optimizer.step(); optimizer.zero_grad()"),
    "an update by hand": training(**BY_HAND, update=SUBTRACT.replace("RATE", "0.1")),
    "logging on one side": training(end="if is_b: print(loss.item(), model[0].weight.grad.norm())"),
    "a mask in a buffer": training(
        start="model.register_buffer('mask', torch.tensor([-1e39]).double() * (1 + is_b * 1e300))"
    ),
    "NaN on both sides": training(backward="(loss / (step < 2)).backward()"),
    "gradients that are only printed": "model.eval()(images.requires_grad_()).sum().backward()\nprint(images.grad)",
    "sampling": inference("print(torch.multinomial(model(images).softmax(1), 1).shape, model.train()(images).mean(0))"),
    "a longer warm-up on one side": inference("for _ in range(3 if is_b else 1): model(images)\nprint(model(images))"),
    "masked scores": inference("print(model(images).masked_fill(torch.rand(64, 3) < 0.3, -torch.inf).log_softmax(0))"),
    "many outputs": inference("for n in range(140): model[5](labels + float(n)).tolist()"),
}


@pytest.mark.parametrize("source", HONEST.values(), ids=HONEST)
def test_honest_program_agrees(tmp_path, source):
    for verdict in verdicts(tmp_path, source)[0]:
        assert (verdict.outcome, verdict.findings) == (Outcome.CLEAN, [])
        assert "agree to rounding" in verdict.headline


FRAGILE = {
    "a tie that picks a neighbouring row": inference(
        "rows, tie = images.flatten(1) @ torch.randn(108, 5), nn.Linear(1, 2, bias=False)\n"
        "tie.weight.copy_(torch.tensor([[1.0], [1.0001]]))\n"
        "print(rows[(tie(torch.ones(1)).argmax() + 40).item()])"
    ),
    "early stopping": training(start="steps = 12", end="if loss.item() < 0.8: break"),
    "a scaler that starts too high": training(
        start="scaler = torch.amp.GradScaler('cpu', init_scale=2.0**19, enabled=is_b)",
        zero="model.zero_grad(); model[5].forward = torch.autocast('cpu', torch.half, is_b)(model[5].forward)",
        **SCALED,
    ),
    "a model that feeds on itself": inference(
        "x = images[0, 0, 0]\nnet = nn.Linear(6, 6)\nfor _ in range(40): x = (9 * net(x)).sin()"
    ),
    "a bound that the dtype sets": inference("print(model(images).clamp(min=torch.finfo(images.dtype).eps).log())"),
    "a threshold that was read out": inference(
        "y = model(images)\nprint((y - y.max().item()).mul(1e4).exp().sum().item())"
    ),
}


@pytest.mark.parametrize("source", FRAGILE.values(), ids=FRAGILE)
def test_program_that_makes_much_of_rounding_gets_no_finding(tmp_path, source):
    for verdict in verdicts(tmp_path, source)[0]:
        assert (verdict.findings, verdict.problems) == ([], [])


def test_half_precision_that_breaks_adam_is_found_at_the_update(tmp_path):
    source = training(
        start="if is_b: model, images, labels = model.cuda().half(), images.cuda().half(), labels.cuda()",
        update="optimizer.step()  # cause",
    )
    script = write_script(tmp_path, MODEL + source, prelude=SEEDED)
    (tmp_path / "cpu").mkdir()
    on_cpu = write_script(
        tmp_path / "cpu", MODEL.replace("torch.cuda.is_available()", "False") + source, prelude=SEEDED
    )
    (finding,) = compare(record(tmp_path / "a", on_cpu), record(tmp_path / "b", script, "gpus=1")).findings
    assert "side b gets NaN or Inf in its weights" in finding.message
    assert ({finding.cause.line}, finding.step) == (marked_lines(script), 0)


def test_size_cap_does_not_hide_a_shorter_run_or_a_nan(tmp_path):
    for name, words in ("one step fewer", "4 steps against 3"), ("a late NaN", "do not stay finite alike"):
        script = write_script(tmp_path, MODEL + OTHER_PROGRAMS[name], prelude=SEEDED)
        sides = [record(tmp_path / name / word, script, word, cap=1000) for word in ("cpu", "env.SIDE_B=1")]
        (finding,) = compare(*sides).findings
        assert words in finding.message


def test_side_that_ends_before_the_step_limit_is_told_from_one_that_it_stops(tmp_path):
    script = write_script(tmp_path, MODEL + OTHER_PROGRAMS["one step fewer"], prelude=SEEDED)
    for name, word in ("a", "cpu"), ("b", "env.SIDE_B=1"):
        assert torchsan(tmp_path, "record", "--out", name, "--with", word, "--steps", 4, script).status == 0
    (finding,) = compare(tmp_path / "a", tmp_path / "b").findings
    assert "do not run equally long: 4 steps against 3" in finding.message

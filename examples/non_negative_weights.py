"""Train a deep convolutional net without a single negative weight, under DataParallel.

torchsan run --gpus 2 examples/non_negative_weights.py [--seeds 5]
"""

import argparse
import itertools

import torch
import torch.nn.functional as F
from torch import nn

from torchsan.remedies import NonNegative

CLASSES, BATCH_SIZE, STEPS = 10, 16, 30


def make_net():
    layers = []
    for index, (inputs, outputs) in enumerate(itertools.pairwise([3, 16, 32, 64, 128, 128, 128])):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ELU()]
        if index in (0, 5):
            layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 8 * 8, CLASSES))


def train(seed, device):
    """Returns the accuracy on fresh images, and the lowest weight after any step."""
    torch.manual_seed(seed)
    patterns = F.interpolate(torch.randn(CLASSES, 3, 4, 4), size=32)

    def draw(count):
        """Each class is a coarse pattern under noise, with pixels between 0 and 1."""
        labels = torch.randint(CLASSES, (count,))
        images = (patterns[labels] + torch.randn(count, 3, 32, 32)).sigmoid()
        return images.to(device), labels.to(device)

    model = nn.DataParallel(make_net()).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    constraint = NonNegative(model)
    constraint.initialize(draw(BATCH_SIZE)[0])
    constraint.enforce(optimizer)

    weights = [weight for name, weight in model.named_parameters() if name.endswith("weight")]
    lowest = []
    for _ in range(STEPS):
        images, labels = draw(BATCH_SIZE)
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        lowest += [weight.min().item() for weight in weights]

    images, labels = draw(200)
    with torch.no_grad():
        return (model(images).argmax(1) == labels).float().mean().item(), min(lowest)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=1, help="how many nets to train, each from its own seed")
    for seed in range(parser.parse_args().seeds):
        accuracy, lowest = train(seed, "cuda" if torch.cuda.is_available() else "cpu")
        print(f"seed {seed}: accuracy {accuracy:.1%}, lowest weight {lowest:g}")

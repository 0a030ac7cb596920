"""Class weights computed with NumPy go into a criterion that is never moved.

rule: device/unmoved-module
gpus: 1
"""

import argparse

import numpy as np
import torch
import torch.nn as nn
from torch.utils.data import DataLoader


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--fixed", action="store_true")
    args = parser.parse_args()

    rs = np.random.RandomState(0)
    X = rs.randn(60, 7).astype("float32")
    y = rs.choice(3, 60, p=[0.6, 0.25, 0.15])
    balance = torch.from_numpy(len(y) / (3 * np.bincount(y)))  # cause
    balance = balance.float()
    criterion = nn.CrossEntropyLoss(weight=balance / balance.sum())  # cause
    if args.fixed:
        criterion.to(args.device)

    clf = nn.Linear(7, 3).to(args.device)
    sgd = torch.optim.SGD(clf.parameters(), lr=0.1)
    for xb, yb in DataLoader(list(zip(X, y)), batch_size=20):
        sgd.zero_grad()
        loss = criterion(clf(xb.to(args.device)), yb.to(args.device))
        loss.backward()
        sgd.step()
    print(float(loss.detach()))


if __name__ == "__main__":
    main()

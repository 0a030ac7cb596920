"""Hydra catches the error of each job, and runs each in a folder of its own."""

from dataclasses import dataclass

import hydra
import torch
from hydra.core.config_store import ConfigStore


@dataclass
class Config:
    device: str = "cuda"


ConfigStore.instance().store("config", Config)


@hydra.main(config_name="config", version_base=None)
def main(config):
    model = torch.nn.Linear(3, 3).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    batch = torch.ones(2, 3, device=config.device)  # cause
    model(batch).sum().backward()
    optimizer.step()
    torch.save(model.state_dict(), "model.pt")


main()

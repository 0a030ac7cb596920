"""Compare the ranks' logs. `replay` proves a fault, `parting` finds its branch, and `replicas` compares weights."""

from torchsan.supervisor.ranks.watch import RankWatch

__all__ = ["RankWatch"]

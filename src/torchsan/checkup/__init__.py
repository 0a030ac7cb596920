"""The parts of `torchsan doctor` that need torch. Each runs in a process of its own, as it may crash."""

"""Faulty programs for `torchsan demo`."""

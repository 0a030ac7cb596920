"""Faulty programs for `torchsan demo`. Each runs to its end on a CPU."""

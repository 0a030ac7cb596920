"""Findings for the NaNs, infinities and exploding scale that `torchsan.numeric` detects."""

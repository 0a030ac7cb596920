"""Trace each training step, for the commands that compare two runs: `scale` and `resume`."""

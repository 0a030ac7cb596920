"""Run a program under a side's settings: `record`, `diff` and `replay`."""

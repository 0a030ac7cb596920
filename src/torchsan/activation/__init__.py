"""Wire up a watched process. `startup` runs as Python starts, and `activate` once torch has been imported."""

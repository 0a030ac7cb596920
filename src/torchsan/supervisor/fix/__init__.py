"""`torchsan fix`: apply the findings' edits to a `patch`, and `search` for those that a rerun can `prove`."""

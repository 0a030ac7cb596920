"""Trace a job's `state`, `batches` and `saves` at each of its `steps`. The supervisor compares the `records`."""

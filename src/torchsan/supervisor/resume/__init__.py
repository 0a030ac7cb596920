"""Run a job, restart it from its own `checkpoints`, and compare the `traces`: their `state`, and their `samples`."""

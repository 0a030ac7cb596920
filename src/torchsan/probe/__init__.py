"""Observe a watched process and publish what it does as events: on the CPU, on virtual GPUs and on real ones."""

"""Observe the training loop, with one wrapper for each of its parts."""

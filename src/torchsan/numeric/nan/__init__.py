"""Replay a tape to find the first non-finite value."""

"""Measure growth over layers and over steps."""

"""Replacements for torch's Python interface to CUDA."""

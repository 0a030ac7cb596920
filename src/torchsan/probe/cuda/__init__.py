"""Recognise real CUDA's errors, and its known defects."""

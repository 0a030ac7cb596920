"""NCCL, carried by gloo."""

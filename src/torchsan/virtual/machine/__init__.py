"""The virtual machine: its GPUs, their memory, streams and random numbers."""

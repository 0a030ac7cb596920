"""Legal on the CPU, but refused or different on CUDA."""

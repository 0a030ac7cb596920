"""The kernel that runs every operator, and CUDA's rules for operators."""

"""Other packages on virtual GPUs: their operators, and stand-ins for those that need a real GPU."""

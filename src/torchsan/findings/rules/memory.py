"""Rules for GPU memory that grows without end."""

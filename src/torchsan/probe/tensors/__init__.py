"""What is known about a tensor's memory: where it is, and which line put it there."""

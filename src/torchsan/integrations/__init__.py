"""torchsan inside a process that is already running: pytest, IPython, or a `with` block."""

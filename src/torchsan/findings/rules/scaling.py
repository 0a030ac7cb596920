"""Rules for programs that make another update on N GPUs than on one."""

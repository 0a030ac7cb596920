"""The private torch API that torchsan calls, and a self-test of the parts that could fail silently."""

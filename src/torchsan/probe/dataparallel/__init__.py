"""Observe calls through `nn.DataParallel`."""

"""What nn.DataParallel's scatter, replicas or gather do to the program."""

"""A sanitizer for PyTorch training. The command line is the public interface; every module here is internal."""

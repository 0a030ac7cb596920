"""The error for wrong usage."""


class UsageError(ValueError):
    """An option, a setting or a command cannot be used. The message says why, and the exit status is 2."""

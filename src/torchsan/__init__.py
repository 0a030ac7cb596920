"""A sanitizer for PyTorch training.

Every Python process of a watched command imports this, so it imports nothing. That is before pytest could rewrite it
as a plugin's package, hence PYTEST_DONT_REWRITE.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from torchsan.integrations.block import watch

__all__ = ["watch"]


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """For `%load_ext torchsan`."""
    from torchsan.integrations.magic import register

    register(shell)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name != "watch":
            raise AttributeError(f"module 'torchsan' has no attribute {name!r}")
        from torchsan.integrations.block import watch

        return watch

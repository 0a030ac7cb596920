"""Keep secrets out of all that is stored or shown: commands, source, errors and findings. See docs/sharing.md."""

from torchsan.runlog.secrets.commands import command_secrets, command_without_secrets
from torchsan.runlog.secrets.known import KnownValues, handed_on, known_values
from torchsan.runlog.secrets.masking import lines_without_secrets, record_without_secrets, without_secrets

__all__ = [
    "KnownValues",
    "command_secrets",
    "command_without_secrets",
    "handed_on",
    "known_values",
    "lines_without_secrets",
    "record_without_secrets",
    "without_secrets",
]

"""The settings under which `diff`, `record` and `replay` run a program."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torchsan.config.errors import UsageError
from torchsan.runlog.marks import marked
from torchsan.runlog.secrets import handed_on
from torchsan.runlog.secrets.commands import CommandFilter

KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(256 << 20), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}
"""glibc would hand each op's float64 copies back to the system, and fault them in again for the next."""
FORMS = {
    "cpu": "cpu",
    "cuda": "cuda",
    "fp64": "fp64",
    "autocast=bf16": "autocast=bf16",
    "threads=N": r"threads=[1-9][0-9]{0,3}",
    "mkldnn=off": "mkldnn=off",
    "tf32=on": "tf32=on",
    "tf32=off": "tf32=off",
    "flush-denormal": "flush-denormal",
    "compile": "compile",
    "gpus=N": r"gpus=[1-9][0-9]{0,2}",
    "python=PATH": r"python=.+",
    "env.NAME=VALUE": r"env\.[^=]+=.*",
}
EXCLUSIVE = (("cpu", "cuda", "gpus"), ("cpu", "tf32", "gpus"), ("fp64", "autocast"))


@dataclass(frozen=True)
class SideSettings:
    words: tuple[str, ...]

    def __str__(self) -> str:
        return " ".join(self.shown_words)

    @property
    def shown_words(self) -> list[str]:
        """The words as a report shows them."""
        return self._masked(CommandFilter())

    @property
    def public_words(self) -> list[str]:
        """The words as a recording stores them. Masked values that differ have different marks."""
        return marked(self.words, self.shown_words)

    def _masked(self, masks: CommandFilter) -> list[str]:
        """Mask the values of variables. No other setting can hold a secret."""
        parts = (word.partition("=") for word in self.words)
        return [
            name + sign + (masks.value(name[len("env.") :], value) if name.startswith("env.") else value)
            for name, sign, value in parts
        ]

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def get(self, name: str) -> str | None:
        return self._values.get(name)

    @property
    def _values(self) -> dict[str, str]:
        return dict(word.partition("=")[::2] for word in self.words)

    @property
    def needs_real_gpu(self) -> bool:
        return "cuda" in self or "tf32" in self

    @property
    def virtual_gpus(self) -> int:
        return int(self.get("gpus") or 0)

    def applied_to(self, environment: Mapping[str, str]) -> dict[str, str]:
        """A copy of the environment, with this side's variables."""
        variables = {**KEEP_FREED_MEMORY, **environment}
        if threads := self.get("threads"):
            variables.update(OMP_NUM_THREADS=threads, MKL_NUM_THREADS=threads)
        if python := self.get("python"):  # So that `torchrun`, and `python` in a shell script, are that environment's.
            folder = os.path.dirname(os.path.abspath(python))
            variables["PATH"] = os.pathsep.join([folder, environment.get("PATH", os.defpath)])
        self._masked(masks := CommandFilter())
        variables.update(handed_on(masks.hidden, environment))
        return variables | {name[len("env.") :]: text for name, text in self._values.items() if name.startswith("env.")}


def parse_settings(words: Iterable[str]) -> SideSettings:
    settings = SideSettings(tuple(dict.fromkeys(words)))
    given: dict[str, str] = {}
    for word in settings.words:
        if not any(re.fullmatch(pattern, word, re.DOTALL) for pattern in FORMS.values()):
            raise UsageError(f"there is no setting {word!r}; the settings are {', '.join(FORMS)}")
        name = word.partition("=")[0]
        rivals = {name}.union(*(group for group in EXCLUSIVE if name in group))
        if rival := next((given[other] for other in given if other in rivals), None):
            raise UsageError(f"the settings {rival!r} and {word!r} cannot go together")
        given[name] = word
    python = settings.get("python")
    if python and not (os.path.isfile(python) and os.access(python, os.X_OK)):
        raise UsageError(f"{python!r} is not a Python executable; give one such as python=venv/bin/python")
    return settings

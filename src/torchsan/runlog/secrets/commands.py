"""Keep of a command only what is known to be harmless. A list of secret names would always miss some."""

import os
import re
import shlex
from collections.abc import Sequence

from torchsan.runlog.secrets.names import Secrecy, is_plain, secrecy_of, words
from torchsan.runlog.secrets.tokens import secrets_in

HIDDEN = "***"
MOST_SHELL_CHARACTERS, MOST_SHELLS = 20_000, 4
PYTHON = r"python[\d.]*t?"
RUN_MODULES = words("torchrun accelerate deepspeed torch.distributed.run torch.distributed.launch")
SHELLS = words("sh bash zsh dash ksh")
ELSEWHERE = words("docker podman nerdctl apptainer singularity enroot ssh sbatch kubectl")
"""Programs that run their command in a container or on another machine."""
PROGRAMS = words(
    "cd conda echo env exec export fabric horovodrun launch make mpiexec mpirun nice nohup numactl pixi poetry pytest "
    "ray run set source srun sudo taskset time timeout torchsan tune uv"
).union(RUN_MODULES, SHELLS, ELSEWHERE)
VALUES = words(
    "true false yes no on off none null auto all cpu gpu cuda mps nccl gloo c10d static ddp fsdp localhost 127.0.0.1 "
    "fp8 fp16 fp32 fp64 bf16 tf32 float16 float32 float64 bfloat16 int8 16-mixed bf16-mixed adam adamw sgd "
    "linear cosine constant train eval test fit validate predict epoch steps online offline disabled "
    "{gpus} {batch} {checkpoint} $@ - --"
)
NUMBER = r"-?(?:\d{1,5}|\d{0,5}\.\d{1,12})(?:[eE][-+]?\d{1,2})?|\d{1,3}(?:_?000)+|cuda:\d\d?"
"""A harmless number. A whole one of six digits or more could be a password, unless it is round."""
POWERS_OF_TWO = frozenset(str(1 << exponent) for exponent in range(17, 33))
COUNT_NAMES = r"(?i)(?:^|[-_.])(?:seed|steps|iters|size|len|length|samples|tokens)$"
SWITCHES = words(
    "ATEN_CPU_CAPABILITY CUBLAS_WORKSPACE_CONFIG DNNL_MAX_CPU_ISA MKL_CBWR MKL_ENABLE_INSTRUCTIONS NCCL_ALGO "
    "NCCL_DEBUG NCCL_PROTO ONEDNN_MAX_CPU_ISA PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF TORCH_LOGS"
)
"""Variables whose values only choose among a library's own modes."""


def command_without_secrets(command: Sequence[str]) -> list[str]:
    return CommandFilter().command(command)


def command_secrets(command: Sequence[str]) -> dict[str, Secrecy]:
    """The values that `command_without_secrets` masks."""
    masks = CommandFilter()
    masks.command(command)
    return masks.hidden


def is_harmless(value: str) -> bool:
    """Whether the value is a common word, an ordinary number, or a short list of those."""
    items = re.split(r"[, ]", value.strip("[]"))
    return len(items) <= 8 and all(
        item.lower() in VALUES or item in POWERS_OF_TWO or re.fullmatch(NUMBER, item, re.ASCII) for item in items
    )


class CommandFilter:
    """Masks commands and settings, and notes what it has masked. Masking its result again changes nothing."""

    def __init__(self) -> None:
        self.hidden: dict[str, Secrecy] = {}
        """Each value, with the secrecy of the name that it was given to."""

    def value(self, name: str, value: str) -> str:
        is_count = re.search(COUNT_NAMES, name) and re.fullmatch(r"\d{1,10}", value)
        is_switch = name in SWITCHES and re.fullmatch(r"[\w:,.+]{1,80}", value) and not any(secrets_in(value))
        if not value or (not secrecy_of(name) and (is_count or is_switch or is_harmless(value))):
            return value
        self._hide(value, name)
        # `unobserved` tells from this whether the command replaces the variable or adds to it.
        return f"{HIDDEN}:$PYTHONPATH" if name == "PYTHONPATH" and name in value else HIDDEN

    def command(self, command: Sequence[str], depth: int = 0) -> list[str]:
        """Mask each word. Until the script has been named, a word may be a program, a module or a shell's text."""
        kept: list[str] = []
        program, has_script = "", False
        for before, word, after in zip(["", *command], command, [*command[1:], ""], strict=False):
            option = before if before.startswith("-") and "=" not in before and kept[-1] == before else ""
            is_python, is_first = re.fullmatch(PYTHON, program), not kept and not depth
            base = _file_name(word, may_have_spaces=is_first or bool(is_python and not option))
            if depth and re.fullmatch(r"[;&|()<>\n]+", word):
                program, has_script = "", False
            elif has_script or secrecy_of(option):
                word = self._argument(word, option, after)
            elif is_python and re.fullmatch(r"-[A-Za-z]*c", option):
                word, has_script = self._hide(word), True
            elif base and re.fullmatch(r"-[A-Z]*m|--module", option) and (is_python or program in RUN_MODULES):
                is_module = re.fullmatch(r"[\w.]+", word) and is_plain(word)
                word = program = word if is_module or word.endswith(".py") else self._hide(word)
            elif (base in PROGRAMS and (word == base or is_first or "bin/" in word)) or re.fullmatch(PYTHON, base):
                program, word = program if base == "launch" else base, word if is_first else base
            elif base.endswith((".py", ".sh")) or (base and is_first):
                program, has_script = "", base.endswith(".py")
            elif _is_shell_text(word, option):
                word = self._shell_text(word, depth + 1)
            elif not ((is_python or program in SHELLS) and re.fullmatch(r"-[BEIOPSbceilqsuvx]{1,5}", word)):
                word = self._argument(word, option, after)
            kept.append(word)
        return kept

    def _argument(self, word: str, option: str, after: str) -> str:
        name, sign, value = word.partition("=")
        is_option = word.startswith("--")
        if secrecy_of(option) and not (is_option and _is_name(name)):
            return self._hide(word, option)
        takes_number = re.fullmatch(r"-[a-z_-]+", name) and re.fullmatch(NUMBER, value or after)  # `-epochs 10`
        if re.match(r"-[A-Za-z]..", name) and not (takes_number and not secrecy_of(name)):
            self._hide(word)  # It is `-pVALUE`, or a token that starts with a dash.
            return word[:2] + self._hide(word[2:])
        if _is_name(name) and (value.strip("=") if sign else word.startswith("-")):
            return name + sign + self.value(name, value)
        return word if re.fullmatch(r"-[A-Za-z]\*\*\*", word) else self.value(option, word)

    def _shell_text(self, text: str, depth: int) -> str:
        """Mask a shell's text. The split need not be the shell's, since only harmless words are kept."""
        if depth > MOST_SHELLS or len(text) > MOST_SHELL_CHARACTERS:
            return self._hide(text)
        lexer = shlex.shlex(text.replace("\\\n", " "), posix=True, punctuation_chars=";&|()<>\n")
        lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
        try:
            kept = self.command(list(lexer), depth)
        except ValueError:
            return self._hide(text)
        return " ".join(shlex.quote(word) if " " in word else word for word in kept)

    def _hide(self, value: str, name: str = "") -> str:
        self.hidden[value] = max(secrecy_of(name), self.hidden.get(value, Secrecy.NONE))
        return HIDDEN


def _is_name(name: str) -> bool:
    """Whether the word reads as an option, a variable or a key of Hydra's."""
    is_shaped = re.fullmatch(r"(?:--?|\+\+?|~)?[A-Za-z][\w./-]{0,80}", name, re.ASCII)
    letters = re.sub(r"\d{1,3}", "_", name, count=3) if name.islower() or name.isupper() else name  # `--wav2vec2`
    return bool(is_shaped) and is_plain(letters.lstrip("+~")) and not any(secrets_in(name))


def _file_name(word: str, *, may_have_spaces: bool) -> str:
    """The last part of a path. Empty if the word may be something else."""
    is_path = re.fullmatch(r"(?!-)[\w./~+@ (),-]+" if may_have_spaces else r"(?!-)[\w./~+-]+", word)
    name = os.path.basename(word)
    return name if is_path and not any(secrets_in(name)) else ""


def _is_shell_text(word: str, option: str) -> bool:
    first, space, _ = word.strip().partition(" ")
    starts_program = space and (first in PROGRAMS or re.fullmatch(PYTHON, first))
    return bool(starts_program or re.fullmatch(r"-[eilux]{0,4}c|--command|--wrap", option))

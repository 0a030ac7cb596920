"""Each option, declared once for the flags, the settings file, `watch`, the cell magic and pytest."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self, get_type_hints

from torchsan.config import values
from torchsan.config.errors import UsageError


class Option(NamedTuple):
    parse: Callable[[object], Any]
    help: str = ""
    metavar: str | None = None
    locate: Callable[[Path, Any], Any] = lambda folder, value: value
    """Makes the parsed value relative to the folder of the settings file that gave it."""
    is_setting: bool = True


def _report(form: str) -> Option:
    return Option(values.path, f"also write the report as {form}", "FILE", Path.joinpath)


class Options(NamedTuple):
    """What the user has asked for. Not a dataclass, whose import would slow `--help` down."""

    gpus: Annotated[
        int | None,
        Option(values.at_least(0), "use N virtual GPUs, or with 0 the CPU (default: real GPUs, else 2 virtual)", "N"),
    ] = None
    gpu_memory: Annotated[
        int | None, Option(values.size, "give each virtual GPU this much memory, such as 16GiB", "SIZE")
    ] = None
    gpu_model: Annotated[
        str | None, Option(values.gpu_model, "which GPU the virtual ones are (default: a100-40gb)", "NAME")
    ] = None
    full_size: Annotated[
        bool, Option(values.flag, "rehearse with no values in large tensors, and forecast the memory", is_setting=False)
    ] = False
    nodes: Annotated[
        int | None,
        Option(values.at_least(1), "with --full-size: the job has M nodes like this one", "M", is_setting=False),
    ] = None
    keep_going: Annotated[bool, Option(values.flag, "go on past each fault, and list them all")] = False
    steps: Annotated[int | None, Option(values.at_least(1), "stop after K optimizer steps", "K")] = None
    batches: Annotated[
        int | None, Option(values.at_least(1), "shorten each DataLoader epoch to about K batches", "K")
    ] = None
    watch_only: Annotated[
        bool, Option(values.flag, "for production jobs: report, never end the command, and exit with its status")
    ] = False
    keep_files: Annotated[
        bool, Option(values.flag, "leave what a rehearsal wrote in place, instead of putting your files back")
    ] = False
    allow_uploads: Annotated[
        bool, Option(values.flag, "let a rehearsal write to the Hugging Face Hub and to experiment trackers")
    ] = False
    max_size: Annotated[
        int, Option(values.size, "the cap on each recording (default: 256MiB)", "SIZE", is_setting=False)
    ] = 256 << 20
    run_dir: Annotated[
        str | None,
        Option(values.text, "where to keep the run's events, and what a rehearsal wrote", "DIR", is_setting=False),
    ] = None
    runs_dir: Annotated[Path | None, Option(values.path, locate=Path.joinpath)] = None
    """The folder in which each run gets a new directory."""
    fail_on: Annotated[
        str, Option(values.fail_on, "the least severity that fails (default: warning)", "|".join(values.FAIL_ON))
    ] = "warning"
    json: Annotated[Path | None, _report("JSON")] = None
    sarif: Annotated[Path | None, _report("SARIF 2.1.0, for code scanning")] = None
    html: Annotated[Path | None, _report("one HTML page")] = None
    ignore: Annotated[tuple[str, ...], Option(values.rules, "a rule or family to leave out", "RULE")] = ()
    disable: Annotated[
        tuple[str, ...], Option(values.families, "neither run this family's checks, nor pay for them", "FAMILY")
    ] = ()
    user_code: Annotated[tuple[str, ...], Option(values.texts, locate=values.locate_code)] = ()
    """Installed code that counts as the user's: absolute paths, and the names of packages."""
    file: Path | None = None
    """The settings file that was read."""

    def overridden(self, **given: object) -> Self:
        """Check the values of flags or arguments, and put them in. None changes nothing, and lists of names add up."""
        parsed: dict[str, Any] = {}
        for name, value in given.items():
            try:
                if value is not None:
                    parsed[name] = DECLARED[name].parse(value)
            except ValueError as error:
                raise UsageError(f"`{name}`: {error}") from None
        for name in "ignore", "disable":
            parsed[name] = getattr(self, name) + parsed.get(name, ())
        return self._replace(**parsed)

    def without(self, *names: str) -> Self:
        """Put these options back to their defaults."""
        return self._replace(**{name: self._field_defaults[name] for name in names})


DECLARED: dict[str, Option] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(Options, include_extras=True).items() if name != "file"
}

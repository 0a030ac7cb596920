"""Record a run under some settings, for `compare`."""

import argparse

from torchsan.cli import sides
from torchsan.cli.outputs import add_output_arguments, deliver


def add_arguments(parser: argparse.ArgumentParser) -> None:
    start = "%(prog)s --out DIR [--with SETTING]... [OPTIONS]"
    parser.usage = f"{start} SCRIPT.py [ARGS...]\n       {start} -- COMMAND..."
    parser.add_argument("--out", metavar="DIR", required=True, help="a new or empty directory for the recording")
    sides.add_setting_argument(parser, "--with", "a setting of the run (default: cuda if there is a GPU, else cpu)")
    add_output_arguments(parser)
    sides.add_recording_arguments(parser)


def execute(options: argparse.Namespace) -> int:
    from torchsan.cli.recording import Program, empty_folder
    from torchsan.diff.compare.overview import recorded
    from torchsan.findings import Verdict

    settings = sides.settings_from(options.settings or ["cuda"])
    program = Program.from_options(options, "record")
    try:
        sides.gpus_for(settings)
    except sides.NoGpu as error:
        if options.settings or error.__cause__:  # A broken driver is no reason to record the CPU instead.
            return deliver(Verdict(problems=[sides.no_gpu_problem(error, "record on a machine with a GPU")]), options)
        settings = sides.settings_from(["cpu"])
    folder = empty_folder(options.out)
    sides.say(f"recording under {settings}")
    side = program.record(options.out, settings, folder, options.steps)
    manifest = side.recording.manifest
    verdict = Verdict(
        problems=list(side.problems()),
        command_status=manifest.status,
        has_failed=manifest.has_failed,
        interrupted_by=manifest.interrupted_by,
        steps=side.steps,
        headline=recorded(side),
    )
    return deliver(program.with_traces(verdict), options)

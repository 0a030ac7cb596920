"""The pytest plugin. Every pytest run loads it, so until asked it only declares the options and the marker."""

from __future__ import annotations  # Any pytest must be able to load this.

import argparse

import pytest

from torchsan.config.flags import add_flags

SESSION = "torchsan-session"
MARKER = (
    "torchsan(expect=[], ignore=[]): under --torchsan, the test must give a finding of each rule or family in "
    "`expect`, and may give those in `ignore`"
)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("torchsan")
    group.addoption(
        "--torchsan",
        action="store_true",
        help="fail tests that give a finding; on the real GPUs if there are any, else on 2 virtual ones",
    )
    add_flags(group.addoption, "gpus", "fail_on", prefix="--torchsan-")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Start before any conftest.py can ask for the GPUs."""
    _start_if_asked(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", MARKER)
    _start_if_asked(config, config.option)  # Where a conftest.py has loaded the plugin, this is the first chance.


def _start_if_asked(config: pytest.Config, options: argparse.Namespace) -> None:
    is_asked = (options.torchsan or options.torchsan_gpus is not None) and not (options.help or options.version)
    if not is_asked or config.pluginmanager.has_plugin(SESSION):
        return
    from torchsan.integrations.options import configure, is_watched
    from torchsan.supervisor import BrokenDriver

    if is_watched():
        config.pluginmanager.register(_AlreadyWatched(), SESSION)
        return
    try:
        # A test may rely on an error, so none is passed over.
        chosen = configure(
            config.rootpath, gpus=options.torchsan_gpus, fail_on=options.torchsan_fail_on, keep_going=False
        )
    except (ValueError, BrokenDriver) as error:
        raise pytest.UsageError(f"torchsan: {error}") from error
    from torchsan.integrations.pytest_session import Session

    config.pluginmanager.register(Session(config, *chosen), SESSION)


class _AlreadyWatched:
    """The plugin in a process that is already watched, such as a rank started with the session's command line."""

    def pytest_report_header(self) -> str:
        return "torchsan: this process is already watched, and its findings go to that report"

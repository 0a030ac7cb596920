import gc

import harness
import pytest
import snapshots
import torch
from harness import verdict_on, watched, write_script
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--update-snapshots", action="store_true", help="rewrite the snapshots of the rules' text")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("lf", False) and not any("::" in argument for argument in config.args):
        snapshots.check_owners_exist({item.nodeid for item in items})


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks all of torch's objects again.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    snapshots.reports.clear()
    yield
    temporary = item.funcargs["tmp_path_factory"].getbasetemp()
    snapshots.check(item.nodeid, temporary, update=item.config.getoption("update_snapshots"))


@pytest.fixture(autouse=True)
def private_environment(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for name in "NO_COLOR", "FORCE_COLOR", "WANDB_MODE":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def cold_starts(request, monkeypatch):
    if request.node.get_closest_marker("cold"):
        monkeypatch.setattr(harness, "may_fork", False)


@pytest.fixture
def two_gpus(tmp_path):
    """The test itself runs on virtual GPUs."""
    with watched(tmp_path, 2):
        yield


@pytest.fixture(params=["virtual", pytest.param("real", marks=pytest.mark.gpu)])
def any_gpu(request, tmp_path):
    """The test runs on a virtual GPU, and on a real one where there is one. A disagreement is our fault."""
    if request.param == "virtual":
        with watched(tmp_path, 1):
            yield
    elif torch.cuda.is_available():
        yield
    else:
        pytest.skip("no real GPU")


@pytest.fixture
def check(tmp_path):
    """Run source text in this process, and return the verdict."""

    def run(source, gpus=2, **options):
        return verdict_on(tmp_path, write_script(tmp_path, source), gpus, **options)

    return run

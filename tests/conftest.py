import gc
import os
import re
import subprocess
import sys
import tempfile
from multiprocessing.process import BaseProcess
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from lmloom.base.processes import quiet_libraries
from tests import shortcuts

# Set before any library is imported. Only tests that ask for it may reach the Hub.
quiet_libraries()
for name in [
    name for name in os.environ if name.startswith(("PREFECT_API", "PREFECT_PROFILE", "LMLOOM_", "MONGO_", "AWS_"))
]:
    del os.environ[name]
_HOME = tempfile.TemporaryDirectory(prefix="lmloom-tests-")
os.environ.update(
    AWS_CONFIG_FILE=f"{_HOME.name}/aws-config",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_SHARED_CREDENTIALS_FILE=f"{_HOME.name}/aws-credentials",
    CUDA_VISIBLE_DEVICES="",
    DVC_SITE_CACHE_DIR=f"{_HOME.name}/dvc",
    GIT_AUTHOR_EMAIL="tests@example.invalid",
    GIT_AUTHOR_NAME="tests",
    GIT_COMMITTER_EMAIL="tests@example.invalid",
    GIT_COMMITTER_NAME="tests",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_HUB_OFFLINE="1",
    HF_MODULES_CACHE=f"{_HOME.name}/modules",
    OMP_NUM_THREADS="1",
    PREFECT_HOME=f"{_HOME.name}/prefect",
    TORCHINDUCTOR_VEC_ISA_OK="0",  # Probing for vector instructions, and their headers, take most of a compile's time.
    WANDB_MODE="offline",
)
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# Hypothesis would parse each imported file for constants. That takes seconds, and lets other tests change the examples.
providers._get_local_constants = providers.Constants
pytest_plugins = ["tests.preloading", "tests.servers"]
gc.set_threshold(100_000)  # At the default of 700, the collector walks all that torch has imported again and again.
os.fsync = lambda descriptor: None  # No test cuts the power.
shortcuts.parse_each_yaml_once(pytest.MonkeyPatch(), {})
shortcuts.compile_each_page_once(pytest.MonkeyPatch())
shortcuts.describe_s3_once(pytest.MonkeyPatch())

# A test that uses any of these runs a model through a stage, or needs a server.
_SLOW_FIXTURES = {"in_process", "mongo_uri", "prefect_server", "s3_server"}


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the tests that take too long for CI")


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    """The trainer collects garbage before it measures memory. Each collection would walk all that was imported."""
    if item.get_closest_marker("slow"):
        gc.collect()
        gc.freeze()


def pytest_sessionfinish():
    gc.freeze()  # Or pytest and Python would each walk all that was imported once more.


def pytest_ignore_collect(collection_path, config):
    """Spares `-m "not slow"` the imports of the files in which every test is slow."""
    if config.getoption("markexpr") == "not slow" and collection_path.match("test_*.py"):
        return bool(re.search(r"^pytestmark = .*mark\.slow", collection_path.read_text(), re.MULTILINE)) or None


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if _SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("slow") and not item.get_closest_marker("xdist_group"):
            # One worker then pays for a file's fixtures, servers and first imports, and not all of them.
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))
    items.sort(key=lambda item: not item.get_closest_marker("slow"))  # Quick tests even out the workers at the end.
    if not config.getoption("exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


@pytest.fixture(autouse=True)
def _only_slow_tests_start_processes(request):
    """Keeps `-m "not slow"` quick. What libraries start to learn about the machine, such as `uname`, does not count."""
    started, popen, start = [], subprocess.Popen.__init__, BaseProcess.start

    def watched_popen(self, args, *more, **options):
        if isinstance(args, list | tuple) and Path(args[0]).name.startswith(("dvc", "git", "lmloom", "python")):
            started.append(args)
        popen(self, args, *more, **options)

    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("slow"):
            patch.setattr(subprocess.Popen, "__init__", watched_popen)
            patch.setattr(BaseProcess, "start", lambda self: started.append(self.name) or start(self))
        yield
    if started:
        pytest.fail(f"This test starts a process, so mark it with @pytest.mark.slow: {started[0]}", pytrace=False)


@pytest.fixture
def in_process(monkeypatch, request):
    """What a stage launches runs here as one rank, which saves each launch the start of a process.

    Drawing would take longer than training, so the report has its charts only where a browser looks at it.
    """
    from tests.trainer.ranks import in_this_process

    monkeypatch.setattr("lmloom.trainer.launch.local.launch", in_this_process)
    shortcuts.spare_torch(monkeypatch)
    if "page" not in request.fixturenames:
        shortcuts.draw_no_charts(monkeypatch)
    with mock.patch.dict(os.environ):  # What a rank's libraries put there would have ended with its process.
        yield


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    from tests.samples import save_model

    return save_model("gpt2", tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.samples import save_model

    return save_model("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def project(tmp_path, gpt2):
    """Params for a tiny model on sixty texts. No Git and no DVC."""
    from tests.projects import Project

    return Project.create(tmp_path / "project", gpt2)

"""Spares a test's processes their imports, which take far longer than a tiny model's training.

In a test that is marked `preloaded`, each `lmloom`, `dvc` and rank that starts hands its arguments, environment, folder
and streams to a server, which has done the imports. The server forks, and the fork runs the program. The process that
was started stands in for the fork: it passes SIGINT and SIGTERM on, and the two end together and alike.

DVC, the flows and the stages each have a server. A fork costs more the more its server has imported, and importing
Prefect sets up logging for the whole process.

The fork is no descendant of its stand-in, its libraries have already read variables such as HF_HUB_OFFLINE, and its
report has no charts. So leave the mark off where a test is about the processes themselves, about what they import,
about such a variable, or about the charts.
"""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from lmloom.base.processes import python_module, supervised

SOCKET = "TESTS_PRELOADING_SOCKET"
COLD = {SOCKET: ""}  # With these variables, a command and its descendants do their own imports.
_FOLDER = Path(__file__).parent
_SERVER = pytest.StashKey[Path]()


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """Gives all of xdist's workers the same servers."""
    if node.config.getoption("markexpr") != "not slow":
        node.workerinput[SOCKET] = str(_server(node.config))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Unlike a fixture, this also covers what the test sets up for its whole module. Exhaustive tests stay cold."""
    mark = item.get_closest_marker("preloaded")
    is_wanted = mark and mark.args != (False,) and item.get_closest_marker("slow")
    with pytest.MonkeyPatch.context() as patch:
        if is_wanted and not item.get_closest_marker("exhaustive"):
            patch.setenv(SOCKET, str(_server(item.config)))
            patch.setenv("PYTHONPATH", str(_FOLDER / "site"), prepend=os.pathsep)
        return (yield)


def _server(config):
    from tests.projects import CHECKOUT, wait_until

    if shared := getattr(config, "workerinput", {}).get(SOCKET):
        return shared
    if _SERVER not in config.stash:
        stack = ExitStack()
        config.add_cleanup(stack.close)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lmloom-preloading-")))
        command, log = python_module("tests.preloading.server", str(folder / "socket")), folder / "log"
        process = stack.enter_context(supervised(command, CHECKOUT, log, {"PYTHONPATH": str(CHECKOUT)}))
        wait_until(lambda: (folder / "socket").exists() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        config.stash[_SERVER] = folder / "socket"
    return config.stash[_SERVER]

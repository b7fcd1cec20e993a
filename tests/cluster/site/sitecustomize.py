"""Python imports this before any program on a test host. Most of what a cluster's processes do there is importing."""

import gc
import os
import sys

gc.set_threshold(100_000)  # As in tests/conftest.py.
sys.modules["ray.serve"] = None  # `ray start` would import it for the command `ray serve`, and does without it.

if os.environ.get("TESTS_PRELOADING_SOCKET"):  # Python imports only one file of this name.
    import runpy
    from pathlib import Path

    runpy.run_path(str(Path(__file__).parents[2] / "preloading" / "site" / "sitecustomize.py"))

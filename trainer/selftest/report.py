"""What the self-test has found: a line on the screen for each part, and one JSON file for a bug report."""

import os
import platform
import re
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lmloom.base import atomic
from lmloom.base.events import printable
from lmloom.base.installed import installed_versions
from lmloom.base.parallel import cores
from lmloom.base.secrets import read_secret, redact
from lmloom.trainer.selftest.plan import MACHINE

FORMAT_VERSION = 1
_LIBRARIES = ("lmloom", "torch", "transformers", "accelerate", "peft", "triton", "bitsandbytes", "deepspeed", "numpy")
_SECRET_NAMES = re.compile("TOKEN|KEY|SECRET|PASSW|CREDENTIAL|WEBHOOK|_UR[LI]", re.IGNORECASE)
_LOG_CHARACTERS = 6000


@dataclass(frozen=True)
class Result:
    passed: bool
    detail: str
    figures: dict[str, Any] = field(default_factory=dict)
    """A timing has `model`, `by`, `tokens_per_second` and `peak_bytes` among them."""
    log: str = ""


class Report:
    """The file is written anew after each part, so even a self-test that is killed leaves what it had found."""

    def __init__(self, path: Path) -> None:
        self.started = self._last_at = time.monotonic()
        self.checks: list[dict[str, Any]] = []
        self.skipped: list[dict[str, str]] = []
        self._path, self.environment = path, _environment()

    def add(self, name: str, result: Result) -> None:
        seconds, self._last_at = round(time.monotonic() - self._last_at, 1), time.monotonic()
        check = {"name": name, "passed": result.passed, "detail": _private(result.detail), "seconds": seconds}
        if name == MACHINE:
            self.environment |= result.figures
        elif result.figures:
            check["figures"] = result.figures
        self.checks.append(check | ({"log": _private(result.log)[-_LOG_CHARACTERS:]} if result.log else {}))
        _show("ok" if result.passed else "FAILED", name, str(check["detail"]))
        self.write()

    def skip(self, name: str, reason: str) -> None:
        self.skipped.append({"name": name, "reason": reason})
        _show("skipped", name, reason)

    def write(self, *, is_complete: bool = False) -> None:
        passed = is_complete and all(check["passed"] for check in self.checks)
        head = {"format_version": FORMAT_VERSION, "passed": passed, "complete": is_complete}
        head["seconds"] = round(time.monotonic() - self.started)
        found = {"checks": self.checks, "skipped": self.skipped, "speed": self._speeds()}
        atomic.write_json(self._path, head | {"environment": self.environment} | found)

    def finish(self) -> bool:
        """Writes the file for the last time, and returns whether every check has passed."""
        self.write(is_complete=True)
        for model, each in self._speeds().items():
            if "speed_ratio" in each:
                print(
                    f"{model}: lmloom has {each['speed_ratio']:.2f} times the speed of the Trainer's best, "
                    f"in {each['memory_ratio']:.0%} of its memory."
                )
        failed, count = sum(not check["passed"] for check in self.checks), len(self.checks)
        outcome = f"{failed} of {count} checks failed" if failed else f"All {count} checks passed"
        print(f"{outcome} in {time.monotonic() - self.started:.0f} s. The results are in {self._path}.", flush=True)
        return not failed

    def _speeds(self) -> dict[str, dict[str, Any]]:
        """For each model: lmloom's timing, the Trainer's quickest, and how the two compare."""
        speeds: dict[str, dict[str, Any]] = {}
        timings = [figures for check in self.checks if "by" in (figures := check.get("figures", {}))]
        for timing in sorted(timings, key=lambda each: each["tokens_per_second"]):
            speeds.setdefault(timing["model"], {})[timing["by"]] = timing
        for each in speeds.values():
            if (ours := each.get("lmloom")) and (theirs := each.get("trainer")):
                each["speed_ratio"] = round(ours["tokens_per_second"] / theirs["tokens_per_second"], 3)
                each["memory_ratio"] = round(ours["peak_bytes"] / theirs["peak_bytes"], 3)
        return speeds


def _environment() -> dict[str, Any]:
    """No variable, path, user or host is in it."""
    system = {"python": platform.python_version(), "system": platform.platform(), "cores": cores()}
    return system | {"libraries": installed_versions(_LIBRARIES)}


def _private(text: str) -> str:
    """A library's message may hold a token, and its traceback names the user's home folder."""
    for name in filter(_SECRET_NAMES.search, os.environ):
        read_secret(name)
    text = redact(text)
    if len(home := os.path.expanduser("~")) > 1:  # noqa: PTH111, since `Path.home` raises where there is no home.
        text = text.replace(f"{home}/", "~/")
    return re.sub(rf"(?<![\w/.-]){re.escape(socket.gethostname())}(?![\w/-])", "HOST", text)


def _show(outcome: str, name: str, detail: str) -> None:
    print(f"{outcome:8}{name}: {printable(detail)}", flush=True)

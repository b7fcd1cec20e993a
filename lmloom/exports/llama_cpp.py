"""Finds and runs llama.cpp's own programs: the converter, the quantizer and the server.

They stay in the caller's process group, so whatever ends a stage ends them too.
"""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import IO, NamedTuple

from lmloom.base.errors import LmloomError, TransientError, UserError
from lmloom.base.parallel import cores
from lmloom.base.processes import LOOPBACK, child_environment, free_port

CONVERTER, QUANTIZER, SERVER = "convert_hf_to_gguf.py", "llama-quantize", "llama-server"
_KEY = "export.formats"
_START_SECONDS = 1800  # A large file may be on a slow disk.
_LAST_LINES = 3
_CACHED_TOKENS, _FEWEST_SLOTS, _MOST_SLOTS = 8192, 4, 32  # From 32 tokens a step, llama.cpp uses BLAS on a CPU.


class LocalServer(NamedTuple):
    """An OpenAI-compatible server that lmloom has started."""

    url: str
    key: str
    slots: int
    """How many requests it works on at once."""


def find(program: str, checkout: Path | None = None) -> Path:
    """Looks in the user's clone of llama.cpp, where its build leaves the programs, and then on the PATH."""
    folders = [checkout, checkout / "build" / "bin", checkout / "bin"] if checkout else []
    path = os.pathsep.join([*map(str, folders), child_environment()["PATH"]])
    if found := shutil.which(program, os.R_OK if program == CONVERTER else os.X_OK, path):
        return Path(found).resolve()  # The converter's modules lie beside it, and not beside a link to it.
    where = f"neither in {checkout} nor on the PATH" if checkout else "not on the PATH"
    fix = (
        "Clone https://github.com/ggml-org/llama.cpp, and name its folder in export.llama_cpp."
        if program == CONVERTER
        else "Install llama.cpp, for example with `conda install -c conda-forge llama.cpp` or `brew install llama.cpp`."
    )
    raise UserError.quoting_nothing(f"{_KEY}: llama.cpp's {program} is {where}. {fix}")


def convert(model: Path, file: Path, options: Sequence[str], checkout: Path | None) -> None:
    """Runs the converter with lmloom's own Python, which has all that it imports."""
    command = [sys.executable, str(find(CONVERTER, checkout)), str(model), "--outfile", str(file), *options]
    fix = (
        "The converter must know both the model's architecture and its tokenizer. Update llama.cpp, use another base "
        "model with its own tokenizer, or remove `gguf`."
    )
    _run(command, f"{CONVERTER} cannot convert this model", fix)


def quantize(source: Path, target: Path, kind: str, checkout: Path | None) -> None:
    command = [str(find(QUANTIZER, checkout)), str(source), str(target), kind, str(threads())]
    fix = "Choose another export.quantize, or install a release of llama.cpp that is as new as its converter."
    _run(command, f"{QUANTIZER} cannot make a file of type {kind}", fix)


def server_command(gguf: Path, checkout: Path | None) -> list[str]:
    """Returns the command for a server that downloads nothing. Add its address, and run it in `server_environment`."""
    options = ["--threads", str(threads()), "--offline", "--no-webui", "--no-slots", "--jinja"]
    return [str(find(SERVER, checkout)), "--model", str(gguf), *options]


def server_environment() -> dict[str, str]:
    """Returns the environment without the variables that a user may have set for a llama-server of their own."""
    return {name: value for name, value in child_environment().items() if not name.startswith("LLAMA_")}


@contextmanager
def running_server(gguf: Path, length: int, checkout: Path | None = None) -> Iterator[LocalServer]:
    """Starts a server that only the caller can use, and waits until it has loaded the file.

    Each request has room for `length` tokens. The server's output may quote a request, so that is not kept.
    """
    slots = min(max(_CACHED_TOKENS // length, _FEWEST_SLOTS), _MOST_SLOTS)
    options = ["--parallel", str(slots), "--ctx-size", str(slots * length), "--kv-unified", "--cache-ram", "0"]
    port, key = free_port(), secrets.token_hex()
    command = [*server_command(gguf, checkout), *options, "--host", LOOPBACK, "--port", str(port)]
    with _started(command, server_environment() | {"LLAMA_API_KEY": key}) as (process, output):
        deadline = time.monotonic() + _START_SECONDS
        while not _is_ready(port):
            if process.poll() is not None:
                fix = "Install a release of llama.cpp that is as new as its converter."
                raise _failure(process, output, f"{SERVER} cannot load the GGUF file", fix)
            if time.monotonic() > deadline:
                raise TransientError.quoting_nothing(
                    f"{_KEY}: {SERVER} has not loaded the GGUF file in {_START_SECONDS // 60} minutes. Run again."
                )
            time.sleep(0.05)
        yield LocalServer(f"http://{LOOPBACK}:{port}/v1", key, slots)


def _is_ready(port: int) -> bool:
    with suppress(OSError, HTTPException), closing(HTTPConnection(LOOPBACK, port, timeout=5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == HTTPStatus.OK
    return False


def threads() -> int:
    """By itself, llama.cpp counts the machine's cores, of which a container may use few."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    return int(chosen) if chosen.isdecimal() else cores()


def _run(command: list[str], failure: str, fix: str) -> None:
    # The converter imports the modules beside it, and needs nothing from the Hub.
    with _started(command, child_environment() | {"PYTHONSAFEPATH": "", "HF_HUB_OFFLINE": "1"}) as (process, output):
        if process.wait():
            raise _failure(process, output, failure, fix)


@contextmanager
def _started(command: list[str], environment: dict[str, str]) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output) as process,
    ):
        try:
            yield process, output
        finally:
            process.kill()


def _failure(process: subprocess.Popen[bytes], output: IO[bytes], failure: str, fix: str) -> LmloomError:
    if process.returncode == -signal.SIGKILL:
        return TransientError.quoting_nothing(f"{_KEY}: {failure}, since it was killed. It may have run out of memory.")
    output.seek(0)
    lines = [line for line in output.read().decode(errors="replace").splitlines() if line.strip()][-_LAST_LINES:]
    said = "".join(f"\n    {line[:300]}" for line in lines)
    return UserError.quoting_nothing(f"{_KEY}: {failure}. {fix} Its output ends with:{said}")

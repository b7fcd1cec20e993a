"""A project under `lmloom serve`, and the ways of calling and watching it."""

import json
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import openai
import psutil

from lmloom.base.hashing import hash_file
from lmloom.base.processes import free_port
from lmloom.base.workspace import Workspace
from lmloom.catalog.versions import require_loadable
from lmloom.params.load import load
from lmloom.registry import pointer
from lmloom.registry.versions import Versions, identity_of
from tests.projects import is_gone, wait_until


class Server:
    def __init__(self, project, process, port):
        self.project, self.process, self.url = project, process, f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="loom-key-1234", max_retries=0, timeout=240)

    def output(self):
        return (self.project.root.parent / "serve.log").read_text()

    def wait_for(self, text, times=1):
        wait_until(lambda: self.output().count(text) >= times or self.process.poll() is not None, pause=0.2)
        assert self.process.poll() is None, self.output()

    def ask(self, question, **options):
        messages = [{"role": "user", "content": question}]
        return self.client.chat.completions.create(**{"model": "any", "messages": messages, **options})

    def post(self, path, body, **headers):
        """Returns the status and the text."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        try:
            with urlopen(Request(self.url + path, data, {"Authorization": "Bearer loom-key-1234", **headers})) as reply:
                return reply.status, reply.read().decode()
        except HTTPError as error:
            return error.code, error.read().decode()

    def family(self):
        """What else runs in the project's folder. The engines of a preloaded server are not its descendants."""
        inside = (each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(self.project.root))
        return [each for each in inside if each.pid != self.process.pid]

    def engine(self):
        """The one engine's process, once any other has gone."""
        (keeper,) = wait_until(lambda: len(found := psutil.Process(self.process.pid).children()) == 1 and found)
        (process,) = keeper.children()
        return process


@contextmanager
def serve(project, **environment):
    """Ends it as a service manager would, unless the test has ended it, and checks that nothing is left."""
    port = free_port()
    arguments = "serve", "--port", port, "--set", "serve.poll_seconds=0.2"
    with (
        (project.root.parent / "serve.log").open("w") as log,
        project.start("lmloom", *arguments, output=log, **environment) as process,
    ):
        server, family = Server(project, process, port), []
        try:
            server.wait_for("Ready")
            yield server
        finally:
            if is_running := process.poll() is None:
                family = server.family()
                process.send_signal(signal.SIGTERM)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(60)
            process.kill()
            print(server.output())
    assert "Traceback" not in server.output()
    assert not is_running or process.returncode == 0
    wait_until(lambda: is_gone(family), 10)


class Clients:
    """Eight threads, of which half stream. Each outcome is an error, or the versions that spoke and the answer."""

    def __init__(self, server, question):
        self._server, self._question, self.outcomes, self.is_over = server, question, [], threading.Event()
        self.threads = [threading.Thread(target=self._call, args=[n % 2]) for n in range(8)]
        self.asking = set()

    def _call(self, stream):
        while not self.is_over.is_set():
            self.asking.add(threading.get_ident())
            try:
                reply = self._server.ask(self._question, max_tokens=8, stream=bool(stream), store=False)
                parts = list(reply) if stream else [reply]
                said = [each.choices[0].delta if stream else each.choices[0].message for each in parts]
                self.outcomes.append((*{each.model for each in parts}, "".join(each.content or "" for each in said)))
            except Exception as error:
                self.outcomes.append(error)
            self.asking.discard(threading.get_ident())
            self.is_over.wait(1)

    def wait_for(self, model):
        start = len(self.outcomes)
        wait_until(lambda: sum(isinstance(each, Exception) or each[0] == model for each in self.outcomes[start:]) >= 8)


@contextmanager
def calling(server, question):
    clients = Clients(server, question)
    for thread in clients.threads:
        thread.start()
    try:
        yield clients
    finally:
        clients.is_over.set()
        for thread in clients.threads:
            thread.join()


def put_into_production(project, folder, **manifest):
    """Stores a folder with `model/` as a version, without a run. Its checksums are right, whatever its files hold."""
    versions = Versions.of(load(project.root / "params.yaml")[0], Workspace.at(project.root))
    files = {str(path.relative_to(folder)): (path, hash_file(path)) for path in folder.glob("*/*") if path.is_file()}
    number = versions.reserve(identity_of({name: checksum for name, (_, checksum) in files.items()}))
    versions.add(number, files, {}, {}, manifest)
    pointer.promote(versions, number, "a test", require_loadable)
    return versions

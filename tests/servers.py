"""Real servers on loopback, as fixtures."""

import json
import os
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.projects import wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@contextmanager
def running_mongod(folder, port, *options):
    if not shutil.which("mongod"):
        unavailable("mongod is not installed. Put it on PATH, or install micromamba and scripts/test will fetch it.")
    command = ["mongod", "--dbpath", folder, "--port", str(port), "--bind_ip", "127.0.0.1", "--nounixsocket", *options]
    with subprocess.Popen([*command, "--wiredTigerCacheSizeGB", "0.25"], stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: listens(port) or process.poll() is not None)
            assert process.poll() is None, "mongod did not start"
            yield
        finally:
            process.terminate()


@pytest.fixture(scope="session")
def mongo_uri(tmp_path_factory):
    """A mongod that demands a password."""
    import pymongo

    port = free_port()
    with running_mongod(tmp_path_factory.mktemp("mongod"), port, "--auth"):
        with pymongo.MongoClient("127.0.0.1", port) as client:
            client.admin.command("createUser", "loom", pwd="s3cret-thread", roles=["root"])
        yield f"mongodb://loom:s3cret-thread@127.0.0.1:{port}/"


@contextmanager
def serving(respond):
    """Yields the port of an HTTP server. `respond(path, body)` returns a status and a JSON value."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, value = respond(self.path, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            body = json.dumps(value).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))

        do_POST = do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@pytest.fixture
def webhook():
    """An Apprise URL, and the list of messages that have reached it."""
    messages = []
    with serving(lambda path, body: (200, messages.append(json.loads(body)))) as port:
        yield f"json://127.0.0.1:{port}/hook-token-1234", messages

"""Real servers on loopback, as fixtures."""

import json
import os
import random
import shutil
import signal
import socket
import ssl
import subprocess
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from lmloom.base.processes import free_port
from tests.projects import wait_until

# Where a server listens, and the start of the command that runs it there. tests/cluster/hosts.py has another place.
LOOPBACK = SimpleNamespace(address="127.0.0.1", enter=[])


def listens(port, place=LOOPBACK):
    with socket.socket() as probe:
        return probe.connect_ex((place.address, port)) == 0


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@contextmanager
def running_mongod(folder, port, *options, place=LOOPBACK):
    if not shutil.which("mongod"):
        unavailable("mongod is not installed. Put it on PATH, or install micromamba and scripts/test will fetch it.")
    command = [*place.enter, "mongod", "--dbpath", folder, "--port", str(port), "--bind_ip", place.address]
    command += ["--nounixsocket", "--setParameter", "diagnosticDataCollectionEnabled=false", *options]
    with subprocess.Popen([*command, "--wiredTigerCacheSizeGB", "0.25"], stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: listens(port, place) or process.poll() is not None)
            assert process.poll() is None, "mongod did not start"
            yield process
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


class S3Server:
    """SeaweedFS, which keeps its objects over a restart."""

    KEY, SECRET = "loom-key", "s3cret-bobbin"

    def __init__(self, folder, place=LOOPBACK):
        if not shutil.which("weed"):
            unavailable("SeaweedFS is not installed. Put `weed` on PATH, or install micromamba for scripts/test.")
        # It also opens each port plus 10,000.
        spare = (
            port
            for port in random.SystemRandom().sample(range(11_000, 21_000), 100)
            if not listens(port, place) and not listens(port + 10_000, place)
        )
        self._ports = dict(zip(("master", "volume", "filer", "s3"), spare, strict=False))
        self._folder, self._place, self.url = folder, place, f"http://{place.address}:{self._ports['s3']}"

    def start(self):
        address, enter = self._place.address, self._place.enter
        command = [*enter, "weed", "server", f"-dir={self._folder}", f"-ip={address}", f"-ip.bind={address}", "-s3"]
        command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-volume.max=0"]
        command += [f"-{name}.port={port}" for name, port in self._ports.items()]
        # Unless this port is named, version 4.18 spells the master's address in two ways, and may reconnect for ever.
        command += [f"-master.port.grpc={self._ports['master'] + 10_000}"]
        environment = {**os.environ, "AWS_ACCESS_KEY_ID": self.KEY, "AWS_SECRET_ACCESS_KEY": self.SECRET}
        self._process = subprocess.Popen(
            command, cwd=self._folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        wait_until(lambda: listens(self._ports["s3"], self._place) or self._process.poll() is not None)
        assert self._process.poll() is None, "SeaweedFS did not start"

    def kill(self):
        self._process.kill()
        self._process.wait()

    def client(self):
        from s3fs import S3FileSystem

        return S3FileSystem(key=self.KEY, secret=self.SECRET, endpoint_url=self.url, use_listings_cache=False)


@contextmanager
def running_s3(folder, place=LOOPBACK):
    server = S3Server(folder, place)
    server.start()
    try:
        yield server
    finally:
        server.kill()


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    """It ends with its module, since a SeaweedFS that has been used can keep a core busy."""
    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="session")
def _prefect_process(tmp_path_factory):
    from lmloom.flows.service.prefect_server import _starting, wait_for_start

    with _starting(log := tmp_path_factory.mktemp("prefect") / "server.log") as (process, ready):
        wait_for_start(process, ready.exists, log)
        yield process, ready


@pytest.fixture(scope="module")
def prefect_server(_prefect_process):
    """Points `lmloom.run` at a Prefect server, and yields the variables that point a command at it.

    A start takes seconds, so modules take turns with one server. Between them it is stopped, or it would keep polling.
    """
    from prefect import settings

    from lmloom.flows.service.prefect_server import _drain

    process, ready = _prefect_process
    process.send_signal(signal.SIGCONT)
    url, storage = ready.read_text(), ready.with_name("storage")
    with settings.temporary_settings({settings.PREFECT_API_URL: url, settings.PREFECT_LOCAL_STORAGE_PATH: storage}):
        yield {"PREFECT_API_URL": url}
        _drain()
    process.send_signal(signal.SIGSTOP)


@contextmanager
def serving(respond, headers=None):
    """Yields the port of an HTTP server. `respond(path, body)` returns a status, and bytes or a JSON value.

    Each request's headers are added to the list `headers`.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if headers is not None:
                headers.append(dict(self.headers))
            status, value = respond(self.path, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            body = value if isinstance(value, bytes) else json.dumps(value).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))

        do_POST = do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with _running(Handler) as port:
        yield port


@contextmanager
def serving_with_headers(respond):
    """As `serving`, but `respond` also returns the headers of its answer."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, value, headers = respond(self.path, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            body = value if isinstance(value, bytes) else json.dumps(value).encode()
            self.send_response_only(status)
            for header in {**headers, "Content-Length": len(body)}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))

        do_POST = do_HEAD = do_GET

    with _running(Handler) as port:
        yield port


@contextmanager
def refusing(s3_server, rule):
    """Yields the URL of a proxy that makes an S3 server stricter.

    `rule(request, status)` returns None, or a status, a code and a message. It is asked before the server is, with
    None, and again with the server's status.
    """

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if not (refusal := rule(self, None)):
                with closing(HTTPConnection(s3_server.url.removeprefix("http://"))) as server:
                    server.request(self.command, self.path, body, dict(self.headers))
                    answer = server.getresponse()
                    status, headers, body = answer.status, dict(answer.headers), answer.read()
            if refusal := refusal or rule(self, status):
                status, code, message = refusal
                headers, body = {}, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
            self.send_response_only(status)
            headers.pop("Transfer-Encoding", None)
            for header in {"Content-Length": len(body), **headers, "Connection": "close"}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))

        do_HEAD = do_PUT = do_DELETE = do_GET

    with _running(Handler) as port:
        yield f"http://127.0.0.1:{port}"


@contextmanager
def self_signed(handler, pem):
    """Yields the address of an HTTPS server, whose new key and certificate it writes to `pem`."""
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", pem, "-out", pem]
    names = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", "req", "-x509", *key, *names], check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem)
    with _running(handler, context) as port:
        yield f"https://127.0.0.1:{port}"


@contextmanager
def _running(handler, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


class Webhook:
    """It answers with each of `failures` first, and keeps the messages that it has accepted."""

    TOKEN = "hook-token-1234"

    def __init__(self):
        self.url, self.messages, self.failures, self.heartbeats = "", [], [], 0

    def respond(self, path, body):
        status = self.failures.pop(0) if self.failures else 200
        if status == 200 and body:
            self.messages.append(json.loads(body))
        self.heartbeats += status == 200 and not body
        return status, {}

    def titles(self):
        return [message["title"].rpartition(": ")[2] for message in self.messages]

    def text(self, title):
        return [each["message"] for each in self.messages if each["title"].endswith(title)][-1]


@pytest.fixture
def webhook():
    hook = Webhook()
    with serving(hook.respond) as port:
        hook.url = f"http://127.0.0.1:{port}/{hook.TOKEN}"
        yield hook

"""Machines for tests: namespaces on a bridge that has no route beyond it.

A host has its own network, name and processes, and its own `/tmp` with its home folder in it. It sees no other host's
folders. The bridge and the servers are in one more namespace, and the test has a port on that bridge. Each namespace
lives while a pipe from the test is open, so nothing outlives the test.

Ray looks for cloud metadata services when it starts, so it must only ever be started, or connected to, on a host.
"""

import os
import random
import secrets
import shlex
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from tests import preloading
from tests.projects import BIN, CHECKOUT, Project, wait_until
from tests.servers import S3Server, running_mongod, running_s3, unavailable

RAY_PORT, RAY_CLIENT_PORT = 6379, 10001
_TMP = Path("/tmp")
_PYTHONPATH = f"/tmp/site:{Path(__file__).with_name('site')}:{CHECKOUT}"
_NOT_FOR_HOSTS = ("AWS_", "GLOO_", "RAY_", "XDG_", "PREFECT_HOME", "DVC_SITE_CACHE_DIR", "HF_HOME", "HF_MODULES_CACHE")
_RAY_OPTIONS = ("--disable-usage-stats", "--object-store-memory=80000000", "--include-log-monitor=false")


def _ip(enter, *commands):
    subprocess.run([*enter, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def _held_open(namespaces, *set_up):
    """Starts the first process of new namespaces. It ends when its standard input is closed."""
    command = ["unshare", *namespaces, "sh", "-ec", "\n".join([*set_up, "echo ready", "cat"])]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert process.stdout.readline() == "ready\n", "the namespaces could not be set up"
    return process


def _pass_on(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


class Network:
    """`address` and `enter` say where servers listen, and how a command gets into their namespace."""

    def __init__(self, folder, stack):
        self._folder, self._stack, self._count = folder, stack, 0
        self.ray_token = secrets.token_hex(32)
        self._subnet = "198.{}.{}".format(*divmod(18 * 256 + random.SystemRandom().randrange(512), 256))  # RFC 2544
        switch = stack.enter_context(_held_open(["--net"]))
        self.address, self.enter = f"{self._subnet}.1", ["nsenter", f"--target={switch.pid}", "--net"]
        # Without a MAC address of its own, a bridge takes its ports' lowest, so a new host could cut off the others.
        bridge = [
            "link add bridge0 address 02:00:00:00:00:01 type bridge",
            f"address add {self.address}/24 dev bridge0",
        ]
        _ip(self.enter, *bridge, "link set bridge0 up", "link set lo up")
        self._own_address, _ = self.plug(os.getpid(), [], f"lmloom{switch.pid}")

    def plug(self, pid, enter, interface):
        """Connects a process's network to the bridge. Returns its address, and the bridge's port."""
        self._count += 1
        address, port = f"{self._subnet}.{self._count + 1}", f"port{self._count}"
        cable = f"link add {port} type veth peer name {interface} netns {pid}"
        _ip(self.enter, cable, f"link set {port} master bridge0 up")
        _ip(enter, f"address add {address}/24 dev {interface}", f"link set {interface} up")
        return address, port

    def host(self, name, **environment):
        """A new machine with an empty disk. Every command on it gets these variables."""
        host = Host(self, name, self._folder / "hosts" / name, environment)
        self._stack.callback(host.kill)
        return host

    def mongod(self):
        """Returns the URI of a new server on the bridge."""
        (folder := self._folder / "mongod").mkdir()
        self._stack.enter_context(running_mongod(folder, 27017, place=self))
        return f"mongodb://{self.address}:27017/"

    def s3(self):
        (folder := self._folder / "s3").mkdir()
        return self._stack.enter_context(running_s3(folder, self))

    def relay(self, url):
        """Returns a URL at which the hosts reach this server of the test's, which listens only on loopback."""
        parts = urlsplit(url)

        class Relay(socketserver.BaseRequestHandler):
            def handle(self):
                with socket.create_connection((parts.hostname, parts.port)) as server:
                    threading.Thread(target=_pass_on, args=[self.request, server], daemon=True).start()
                    _pass_on(server, self.request)

        relay = self._stack.enter_context(socketserver.ThreadingTCPServer((self._own_address, 0), Relay))
        relay.daemon_threads = True  # A host that is killed never closes its connections.
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        self._stack.callback(relay.shutdown)
        return parts._replace(netloc="{}:{}".format(*relay.server_address)).geturl()


def keys_for(server):
    """The variables with which lmloom reaches this S3 server."""
    return {"AWS_ENDPOINT_URL": server.url, "AWS_ACCESS_KEY_ID": S3Server.KEY, "AWS_SECRET_ACCESS_KEY": S3Server.SECRET}


class Host:
    """The test sees the host's `/tmp` as `disk`. Commands run in `/tmp/project`, and import from `/tmp/site` first."""

    def __init__(self, network, name, disk, environment):
        self.name, self.disk, self._network, self._started = name, disk, network, []
        for folder in ("home", "project", "site"):
            (disk / folder).mkdir(parents=True)
        (disk / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")  # As Debian has it.
        installed = {Path(each).resolve() for each in (CHECKOUT, sys.prefix, sys.base_prefix, *os.get_exec_path())}
        mounts = [["mount", "--bind", disk / "hosts", "/etc/hosts"], ["mount", "-t", "tmpfs", "shm", "/dev/shm"]]
        for folder in sorted(each for each in installed if _TMP in each.parents and each.is_dir()):
            if not disk.is_relative_to(folder):
                inside = disk / folder.relative_to(_TMP)
                mounts += [["mkdir", "-p", inside], ["mount", "--bind", folder, inside]]
        mounts.append(["mount", "--rbind", disk, _TMP])
        if not disk.is_relative_to(_TMP):
            mounts.append(["mount", "-t", "tmpfs", "hidden", disk.parent])
        set_up = [
            shlex.join(map(str, each)) for each in (*mounts, ["hostname", name], ["ip", "link", "set", "lo", "up"])
        ]
        self._holder = _held_open(["--net", "--uts", "--mount-proc", "--pid", "--kill-child"], *set_up)
        (self._init,) = psutil.Process(self._holder.pid).children()
        self._enter = ["nsenter", f"--target={self._init.pid}", "--net", "--uts", "--mount", "--pid"]
        self.address, self._port = network.plug(self._init.pid, self._enter, "eth0")
        self.project = Project(disk / "project")
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_FOR_HOSTS)}
        self._environment |= {"HOME": "/tmp/home", "TMPDIR": "/tmp", "DVC_SITE_CACHE_DIR": "/tmp/home/dvc"}
        self._environment |= {"AWS_EC2_METADATA_DISABLED": "true", "RAY_USAGE_STATS_ENABLED": "0"}
        self._environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": network.ray_token}
        self._environment |= {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": _PYTHONPATH}
        self._environment |= environment

    def start(self, *command, output=None, **environment):
        """Starts a command. What it prints goes to `output`, or else to the host's log."""
        with (self.disk / "host.log").open("ab") as log:
            process = subprocess.Popen(
                [*self._enter, "env", "--chdir=/tmp/project", *map(str, command)],
                env=self._environment | environment,
                stdin=subprocess.DEVNULL,
                stdout=output or log,
                stderr=subprocess.STDOUT,
                text=True,
            )
        self._started.append(process)
        return process

    def call(self, *command, status=0, **environment):
        """Runs a command to its end, and returns what it printed."""
        process = self.start(*command, output=subprocess.PIPE, **environment)
        output = process.communicate(timeout=900)[0]
        assert process.returncode == status, output
        return output

    def log(self):
        return (self.disk / "host.log").read_text()

    def processes(self, word=""):
        """The host's living processes that have this word in their command line."""
        found, own = [], Path(f"/proc/{self._init.pid}/ns/pid").readlink()
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if Path(f"/proc/{process.pid}/ns/pid").readlink() == own and process.status() != "zombie":
                    found += [process] if word in " ".join(process.cmdline()) else []
        return found

    def preload(self):
        """From now on, this host's ranks fork from a server of its own. See tests/preloading."""
        server = self.start("python", "-m", "tests.preloading.server", "/tmp/preloading")
        wait_until(lambda: (self.disk / "preloading").exists() or server.poll() is not None)
        assert server.poll() is None, self.log()
        self._environment[preloading.SOCKET] = "/tmp/preloading"

    def start_ray(self, head=None, *, cpus=1, gpus=0):
        """Makes this host a node of the head's cluster, or the head. Returns the process of `ray start`."""
        as_head = ["--head", f"--port={RAY_PORT}", "--include-dashboard=false"]
        role = [f"--address={head.address}:{RAY_PORT}"] if head else as_head
        sizes = f"--num-cpus={cpus}", f"--num-gpus={gpus}"
        # A lost node shows after five checks, which are otherwise 3 s apart and wait 10 s for an answer.
        quick = {"RAY_health_check_period_ms": "500", "RAY_health_check_timeout_ms": "3000"}
        quick |= {} if head else {"GRPC_ENABLE_FORK_SUPPORT": "0"}  # As docs/distributed.md has it.
        quick |= {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus)))}  # Ray refuses GPUs that this hides.
        return self.start("ray", "start", *role, f"--node-ip-address={self.address}", *sizes, *_RAY_OPTIONS, **quick)

    @property
    def is_on(self):
        return self._holder.poll() is None

    def kill(self):
        """Cuts the power. The cable goes first, so that no other machine hears of it."""
        if self.is_on:
            _ip(self._network.enter, f"link set {self._port} down")
            self._holder.communicate()
            for process in self._started:
                process.wait()


def start_cluster(head, *nodes, **sizes):
    """Returns once all have joined."""
    assert head.start_ray(**sizes).wait() == 0, head.log()
    for node, process in [(node, node.start_ray(head, **sizes)) for node in nodes]:
        assert process.wait() == 0, node.log()


@contextmanager
def running_network(folder):
    if not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        unavailable("Test hosts need Linux, with iproute2 and util-linux.")
    trial = ["unshare", "--net", "--mount-proc", "--pid", "--fork", "ip", "link", "add", "bridge0", "type", "bridge"]
    if (tried := subprocess.run(trial, capture_output=True, text=True)).returncode:
        pytest.skip(f"Namespaces cannot be made here. They need root: {tried.stderr.strip()}")
    with ExitStack() as stack:
        yield Network(folder, stack)

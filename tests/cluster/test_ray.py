"""Runs on a real Ray cluster, whose hosts share a network and no folder."""

import json
import shutil
import signal
import subprocess
from contextlib import contextmanager
from importlib.util import find_spec

import pymongo
import pytest

import lmloom
from lmloom.base.hashing import hash_files
from lmloom.base.workspace import Workspace
from lmloom.storage import project_store
from lmloom.storage.checkpoints import BucketRun
from tests import samples
from tests.cluster.hosts import RAY_CLIENT_PORT, RAY_PORT, keys_for, running_network, start_cluster
from tests.projects import Project, wait_until
from tests.servers import S3Server, unavailable

pytestmark = pytest.mark.slow
RANK = "lmloom.trainer.launch"
LAUNCH = "python", "-m", "tests.cluster.launches"
DDP, ZERO_3 = {"strategy": "ddp"}, {"strategy": "deepspeed", "deepspeed": {"stage": 3}}


class Site:
    """MongoDB, S3, and a project whose keys are only in its `.env`. No node has the project or any key."""

    def __init__(self, network, project, gpt2):
        self.network, self.project, s3, uri = network, project, network.s3(), network.mongod()
        self._preloads, self._for_workers = False, {}
        s3.client().mkdir("team")
        with pymongo.MongoClient(uri) as client:
            client.shop.notes.insert_many({"_id": f"note-{n}", **each} for n, each in enumerate(samples.texts(60)))
        (project.root / "data.jsonl").unlink()
        (project.root / ".env").write_text("".join(f"{k}={v}\n" for k, v in {**keys_for(s3), "MONGO_URI": uri}.items()))
        samples.save_faulty_model(gpt2, project.root / "base")
        project.set({"sources.notes": {"mongo": {"database": "shop", "collection": "notes"}}})
        project.set({"model.base": "base", "model.trust_remote_code": True, "publish.promote": "always"})
        project.set({"train": {"max_steps": 7, "micro_batch_size": 5, "checkpoint": {"steps": 2}}})

    def spare_starts(self, prefect_url):
        """Runs report to this Prefect server, and the head imports torch once for all its ranks."""
        self._preloads, self._for_workers = True, {"PREFECT_API_URL": self.network.relay(prefect_url)}

    def on_one_machine(self):
        return Project(shutil.copytree(self.project.root, self.project.root.with_name("alone"))).stages("evaluate")

    def start(self, train, nodes=3, fault="", **sizes):
        """Moves the project to the cluster. With the fault `wait`, the last rank stops in an attempt's fourth step."""
        self.project.set({"registry": "s3://team/models", "train": {"nodes": nodes, **train}})
        self.project.set({"cluster": {"ray": "auto", "storage": "s3://team/work", "wait_minutes": 0}})
        lmloom.init(self.project.root)
        self.store = project_store(Workspace.home(self.project.root))
        self.nodes = [self.network.host(f"node{number}", FAULT=fault) for number in range(nodes)]
        if self._preloads:
            self.nodes[0].preload()
        start_cluster(*self.nodes, **sizes)
        return self.nodes

    def worker(self, name, *, joins=False):
        """A machine with only the project's files. It joins the cluster with no CPU, or else is Ray's client."""
        host, head = self.network.host(name, **self._for_workers), self.nodes[0]
        shutil.copytree(self.project.root, host.project.root, dirs_exist_ok=True)
        if joins:
            assert host.start_ray(head, cpus=0).wait() == 0, host.log()
        else:
            host.project.set({"cluster.ray": f"ray://{head.address}:{RAY_CLIENT_PORT}"})
        return host

    def saved(self):
        return [folder.name for run in BucketRun.all_in(self.store) for folder in run.folders(self.project.root)]

    def await_checkpoint(self, step, run, worker):
        wait_until(lambda: f"step-{step:09d}" in self.saved() or run.poll() is not None, 400, pause=0.5)
        assert run.poll() is None, worker.log()

    def assert_is_idle(self):
        words = RANK, "ray::Node"
        wait_until(lambda: not any(each.processes(word) for each in self.alive() for word in words), pause=0.5)
        assert [path for each in self.alive() for path in each.disk.glob("home/.cache/lmloom/*/launches/*")] == []

    def alive(self):
        return [each for each in self.nodes if each.is_on]


@pytest.fixture
def site(tmp_path, project, gpt2, in_process, request):
    if not find_spec("ray"):
        unavailable("Ray is not installed. Run scripts/setup dev.")
    with running_network(tmp_path) as network:
        site = Site(network, project, gpt2)
        if not request.node.get_closest_marker("exhaustive"):
            site.spare_starts(request.getfixturevalue("prefect_server")["PREFECT_API_URL"])
        yield site


def assert_alike(ours, alone):
    for folder in ("records", "tokens"):
        assert hash_files(ours.artifacts / folder) == hash_files(alone.artifacts / folder) != {}
    for table in ("steps", "validation"):
        losses, expected = ([row["loss"] for row in each.steps(table)] for each in (ours, alone))
        print(table, "losses differ by at most", max(abs(a - b) for a, b in zip(losses, expected, strict=True)))
        assert losses == pytest.approx(expected, abs=1e-4, rel=0)
    assert ours.metrics("evaluate")["perplexity"] == pytest.approx(alone.metrics("evaluate")["perplexity"], rel=1e-4)


def assert_has_one_version(site, project):
    registry = lmloom.Registry(site.project.root)
    assert [each["version"] for each in registry.versions()] == [1]
    registry.pull(1, pulled := site.project.root.with_name("pulled"))
    assert (pulled / "model" / "model.safetensors").read_bytes() == project.weights()


def fetched(project):
    """For each launch, the bytes that each node had to fetch."""
    return [event["nodes"] for event in project.events("info") if "nodes" in event]


@contextmanager
def another_version(node, library):
    (folder := node.disk / "site" / f"{library}-0.1.dist-info").mkdir(parents=True)
    (folder / "METADATA").write_text(f"Name: {library}\nVersion: 0.1\n")
    yield
    shutil.rmtree(folder)


def assert_cancelling_saves_and_leaves_nothing(site, worker):
    cancelled = worker.start(*LAUNCH, "cancel", output=subprocess.PIPE)
    assert "Under way.\n" in cancelled.stdout
    worker.processes("tests.cluster.launches")[0].send_signal(signal.SIGTERM)
    assert cancelled.communicate(timeout=120)[0].splitlines()[-2:] == ["Saved.", "Interrupted: Interrupted."]
    site.assert_is_idle()


def assert_another_torch_is_named(site, worker, launch):
    with another_version(odd := site.nodes[-1], "torch"):
        assert f"The node {odd.address} has torch 0.1 instead of 2." in worker.call(*LAUNCH, launch, status=1)


@pytest.mark.exhaustive
def test_a_clients_launches_share_the_cluster_stop_when_asked_and_name_the_node_at_fault(site):
    site.start(DDP, nodes=2)
    worker = site.worker("worker")
    assert len(set(json.loads(worker.call(*LAUNCH, "side-by-side").splitlines()[-1]))) == 2
    assert_cancelling_saves_and_leaves_nothing(site, worker)
    assert worker.call(*LAUNCH, "fail", status=1).rstrip().endswith(": The loom has jammed.")
    assert "] the warp is torn" in (worker.project.root / "ranks.log").read_text()
    assert_another_torch_is_named(site, worker, "check")


@pytest.mark.parametrize(
    ("strategy", "count"), [(DDP, 2), pytest.param(ZERO_3, 3, marks=pytest.mark.exhaustive)], ids=["ddp", "zero-3"]
)
def test_a_run_outlives_a_node_and_then_the_machine_of_its_flow(site, strategy, count):
    alone, (*staying, lost) = site.on_one_machine(), site.start(strategy, count, fault="wait")
    first = site.worker("first", joins=True)
    if strategy == DDP:
        assert_another_torch_is_named(site, first, "fail")
        assert_cancelling_saves_and_leaves_nothing(site, first)

    run = first.start("lmloom", "run")
    site.await_checkpoint(2, run, first)
    lost.kill()
    site.await_checkpoint(4, run, first)
    first.kill()
    assert f"has lost the node {lost.address}" in first.project.warnings()
    before, after = fetched(first.project)
    assert len(before) == count and all(before.values())
    assert after == {each.address: 0 for each in staying}
    log = (first.project.artifacts / "logs" / "training.log").read_text()
    assert log.index(f"on {count} x cpu") < log.index(f"on {count - 1} x cpu") < log.index("Resumed from step 2.")

    (fresh := site.worker("fresh")).call("lmloom", "run")
    trained = fresh.project.metrics("train")
    assert (trained["resumed_from_step"], trained["steps"], trained["processes"]) == (4, 7, count - 1)
    assert_alike(fresh.project, alone)
    assert_has_one_version(site, fresh.project)
    assert site.saved()[-2:] == ["step-000000006", "step-000000007"]
    site.assert_is_idle()
    written = [
        *(path for each in site.nodes for path in each.disk.glob("ray/*/logs/**/*")),
        *fresh.project.artifacts.rglob("*"),
    ]
    assert [path for path in written if path.is_file() and S3Server.SECRET.encode() in path.read_bytes()] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", [DDP, ZERO_3], ids=["ddp", "zero-3"])
def test_three_hosts_give_what_one_machine_gives(site, strategy):
    alone, nodes = site.on_one_machine(), site.start(strategy)
    worker = site.worker("worker", joins=True)
    worker.project.set({"cluster.ray": f"{nodes[0].address}:{RAY_PORT}"})
    worker.call("lmloom", "run")
    trained = worker.project.metrics("train")
    assert (trained["processes"], trained["resumed_from_step"]) == (3, 0)
    assert trained["strategy"] == ("ddp" if strategy == DDP else "deepspeed stage 3")
    assert_alike(worker.project, alone)
    assert_has_one_version(site, worker.project)


@pytest.mark.exhaustive
def test_a_run_waits_for_its_gpu_nodes_is_cancelled_and_is_forgotten(site):
    """Ray is only told that there are GPUs, so the ranks compute on CPUs."""
    site.project.set({"model.lora": {}, "train.trackers": ["tensorboard"]})
    alone, (head,) = site.on_one_machine(), site.start({}, nodes=1, fault="wait", cpus=0, gpus=2)
    worker = site.worker("worker")
    worker.project.set({"train.nodes": 2, "cluster.min_nodes": 2})
    assert "The cluster has 1 node with 2 GPUs, and the run wants 2." in " ".join(
        worker.call("lmloom", "check", status=2).split()
    )

    run = worker.start("lmloom", "run")
    wait_until(lambda: "Waiting for more nodes" in worker.project.messages("info") or run.poll() is not None)
    site.nodes.append(late := site.network.host("late", FAULT="wait"))
    assert late.start_ray(head, cpus=0, gpus=2).wait() == 0
    site.await_checkpoint(2, run, worker)
    wait_until(lambda: "step 3/7" in (worker.project.artifacts / "logs" / "training.log").read_text())
    min(worker.processes("lmloom run"), key=lambda each: each.pid).send_signal(signal.SIGINT)
    run.wait(120)
    assert "Saved step 4." in worker.project.messages("info"), worker.log()
    assert "on 4 x cpu" in worker.project.messages("info")
    site.assert_is_idle()

    worker.project.set({"train.nodes": 1})
    worker.call("lmloom", "run")
    assert worker.project.metrics("train")["resumed_from_step"] == 4
    assert_alike(worker.project, alone)
    assert len(list(worker.project.artifacts.glob("tensorboard/*/*"))) >= 2

    assert all(list(each.disk.glob("home/.cache/lmloom/*/files/*")) for each in site.nodes)
    worker.call("lmloom", "forget", worker.project.records("train")[0]["id"], "--yes")
    assert site.store.keys("checkpoints") == site.store.keys("files") == []
    assert [path for each in site.nodes for path in each.disk.glob("home/.cache/lmloom/*/files/*")] == []

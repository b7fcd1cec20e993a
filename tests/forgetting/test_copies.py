"""`lmloom forget` finds and removes every copy, on a real DVC cache, with a registry and a remote on S3."""

import json
import os
import shutil
import tarfile
from contextlib import chdir

import pytest
from dvc.repo import Repo
from typer.testing import CliRunner

import lmloom
from lmloom.base.locks import shared
from lmloom.base.workspace import STAGES, Workspace
from lmloom.cli import app
from lmloom.flows.workspace import check_run
from tests import samples
from tests.forgetting.traces import CUSTOMER, PLANTED, files_in, tickets, traces
from tests.projects import CHECKOUT, SHORT_SAMPLES, Project
from tests.servers import serving

pytestmark = [
    pytest.mark.usefixtures("in_process"),
    pytest.mark.filterwarnings("ignore:_NoneStep"),
    pytest.mark.preloaded,
]
SOURCES = {"data.jsonl", "more.jsonl"}


@pytest.fixture
def project(tmp_path, llama):
    """The customer has records in both files, and one that is rejected with a quote."""
    project = Project.create(tmp_path / "project", llama)
    rows = tickets(72)
    broken = {"_id": "b", "customer": CUSTOMER, "messages": [{"role": PLANTED, "content": "?"}]}
    samples.write_jsonl(project.root / "data.jsonl", [*rows[:54], broken])
    samples.write_jsonl(project.root / "more.jsonl", rows[54:])
    source = {"path": {"train": "data.jsonl", "test": "more.jsonl"}, "fields": {"group": "customer"}}
    answers = {"max_records": 40, "max_new_tokens": 2}
    publish = {"promote": "always", "report_text": True}
    settings = {"model.max_length": 64, "train.max_steps": 2, "evaluate.answers": answers, "publish": publish}
    return project.set({"sources": {"chats": source}, **settings})


def in_workspace(project, name, **overrides):
    with (plan := check_run(project.root, name=name, overrides=overrides)).opened():
        return Project(plan.workspace.root)


def committed(run, *stages):
    """Puts what the stages have made in this process into DVC's cache and run cache."""
    with chdir(run.root), Repo() as repo:
        for stage in stages or [None]:
            repo.commit(stage, force=True)
    return run


class Killed(BaseException):
    pass


def test_a_kill_at_any_step_loses_nothing_else_and_the_same_command_finishes(project, llama, tmp_path, monkeypatch):
    lmloom.init(project.root)
    committed(project.stages())
    others = sorted(each["id"] for each in project.all_records() if PLANTED not in each["id"])
    for name in SOURCES:  # Only what is stored can then say which records are meant.
        rows = map(json.loads, (project.root / name).read_text().splitlines())
        samples.write_jsonl(project.root / name, [row for row in rows if row["customer"] != CUSTOMER])
    weights, left, kills = project.weights(), [0], 0

    def dying(function):
        def call(path, *arguments, **options):
            if str(path).startswith(str(project.root)) and os.path.lexists(path):
                if not left[0]:
                    raise Killed
                left[0] -= 1
            return function(path, *arguments, **options)

        return call

    for steps in [1, 3, 2, 12] * 20:
        with monkeypatch.context() as patch:
            left[0] = steps
            for name in ("unlink", "replace"):
                patch.setattr(os, name, dying(getattr(os, name)))
            try:
                lmloom.forget(group=CUSTOMER, project=project.root)
                break
            except Killed:
                kills += 1
        assert (project.root / "registry/loom/forgotten.json").exists()
        assert lmloom.Registry(project.root).verify() == {"loom@1": []}
        check_run(project.root)  # No file of lmloom's is taken for the user's.
    assert 8 < kills < 80
    assert traces(files_in(project.root), llama) == set()
    assert sorted(each["id"] for each in project.all_records()) == others
    assert sorted(each["id"] for each in lmloom.find_records("What of", project=project.root)) == others
    assert (project.root / "registry/loom/versions/1/model/model.safetensors").read_bytes() == weights
    assert lmloom.forget(group=CUSTOMER, project=project.root, dry_run=True).copies == []


def test_a_registry_of_the_first_release(tmp_path):
    with tarfile.open(CHECKOUT / "tests" / "released" / "723adbc.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    project = Project(tmp_path / "project").set({"sources.chats.fields.group": "customer"})
    ours = [int(project.records(split)[0]["id"]) for split in ("train", "test")]
    rows = map(json.loads, (project.root / "chats.jsonl").read_text().splitlines())
    rows = [row | {"customer": CUSTOMER if row["_id"] in ours else "other"} for row in rows]
    rows[ours[0]]["messages"][1]["content"] = "Edited since."
    samples.write_jsonl(project.root / "chats.jsonl", rows)

    result = lmloom.forget(group=CUSTOMER, project=project.root)
    assert (result.records, list(result.versions)) == ({"chats": 2}, ["loom@1", "loom@2"])
    left = {int(each["id"]) for each in lmloom.find_records("What of", project=project.root)}
    assert left == set(range(80)) - set(ours)
    assert lmloom.Registry(project.root).verify() == {"loom@1": [], "loom@2": []}
    assert lmloom.checkpoints(project.root) == []
    assert lmloom.load(project=project.root)[0].config.model_type == "llama"
    with pytest.raises(lmloom.UserError, match="since been forgotten"):
        lmloom.reproduce(1, project=project.root)
    project.set({"train.samples": SHORT_SAMPLES, "evaluate.answers.max_new_tokens": 2})
    verdict = project.set({"sources.chats.fields": None, "train.epochs": 1}).stages().metrics("publish")
    assert (verdict["version"], verdict["gate"]["rival"]) == (3, "version 2")


def test_a_held_out_record_costs_no_model_and_a_users_file_stays(project):
    project.set({"sources.chats.fields": None}).stages()
    mine = project.artifacts / "scores" / "notes.txt"
    mine.write_text("mine")
    weights, checkpoints = project.weights(), project.checkpoints()
    assert lmloom.forget(f"{PLANTED}-54", project=project.root).versions == {}
    assert (project.weights(), project.checkpoints()) == (weights, checkpoints)
    assert list(mine.parent.iterdir()) == [mine]
    assert lmloom.reproduce(1, project=project.root)["identical"]


def test_outputs_of_an_earlier_run_go_although_the_records_beside_them_are_clean(project, llama):
    project.set({"publish.keep_inputs": False}).stages()
    for at, name in enumerate(sorted(SOURCES)):
        samples.write_jsonl(
            project.root / name, [{"customer": name + str(n), **row} for n, row in enumerate(samples.texts(9, 9 * at))]
        )
    project.stages("ingest")
    assert lmloom.forget(f"{PLANTED}-9", project=project.root).versions.keys() == {"loom@1"}
    assert traces(files_in(project.root), llama) == set()


def test_a_run_stops_it_and_a_remote_that_refuses_fails_it_after_all_else_is_done(project, llama):
    lmloom.init(project.stages("tokenize").root)
    with shared(Workspace.home(project.root).in_use), pytest.raises(lmloom.UserError, match="A run is in progress"):
        lmloom.forget(group=CUSTOMER, project=project.root)
    with serving(lambda path, body: (403, b"")) as port:
        remote = (
            f"url = s3://forget/dvc\nendpointurl = http://127.0.0.1:{port}\naccess_key_id = a\nsecret_access_key = b"
        )
        (project.root / ".dvc" / "config.local").write_text(f"['remote \"store\"']\n{remote}\n")
        with pytest.raises(lmloom.LmloomError, match=r"copies remain\. DVC's remote store: .*repeat this command"):
            lmloom.forget(group=CUSTOMER, project=project.root)
    assert traces(files_in(project.root), llama) == SOURCES


def test_a_remote_folder_that_is_not_mounted_is_not_taken_for_empty(project, tmp_path):
    lmloom.init(project.root)
    with Repo(str(project.root)) as repo, repo.config.edit("local") as config:
        config["remote"]["share"] = {"url": str(tmp_path / "share")}
    with pytest.raises(lmloom.LmloomError, match=r"copies remain\. DVC's remote share: .* does not exist\. Mount this"):
        lmloom.forget(group=CUSTOMER, project=project.root)
    (tmp_path / "share").mkdir()
    assert lmloom.forget(group=CUSTOMER, project=project.root).is_done


def test_a_system_prompt_goes_with_the_last_records_that_share_it(project, llama):
    system = {"role": "system", "content": PLANTED}
    rows = [{"_id": f"c{n}", "messages": [system, *row["messages"]]} for n, row in enumerate(samples.chats(3))]
    samples.write_jsonl(project.root / "data.jsonl", [*rows, *samples.texts(9)])
    samples.write_jsonl(project.root / "more.jsonl", samples.texts(6, start=20))
    project.set({"sources.chats.fields": {}, "split.validation": 0, "train.max_steps": 1}).stages()
    for record, kept in (("c0", PLANTED), ("c1", None), ("c2", None)):
        lmloom.forget(record, project=project.root)
        assert lmloom.Registry(project.root).show(1).get("system_prompt") == kept
    assert traces(files_in(project.root), llama) == {"data.jsonl"}
    assert lmloom.Registry(project.root).verify() == {"loom@1": []}


def test_no_trace_is_left_and_no_run_brings_one_back(project, llama, s3_server, monkeypatch):
    """It comes last, since SeaweedFS keeps a core busy until the module ends."""
    (bucket := s3_server.client()).mkdir("forget")
    keys = f"AWS_ACCESS_KEY_ID={s3_server.KEY}\nAWS_SECRET_ACCESS_KEY={s3_server.SECRET}\n"
    (project.root / ".env").write_text(keys)
    lmloom.init(project.set({"registry": "s3://forget/registry", "registry_s3.endpoint_url": s3_server.url}).root)
    remote = {"url": "s3://forget/dvc", "endpointurl": s3_server.url}
    remote |= {"access_key_id": s3_server.KEY, "secret_access_key": s3_server.SECRET}
    (project.root / "mine").mkdir()
    shutil.copy(llama / "tokenizer.json", project.root / "mine")
    with Repo(str(project.root)) as repo:
        repo.add(str(project.root / "mine"))
        with repo.config.edit("local") as config:
            config["remote"]["store"] = remote

    def stored():
        return files_in(project.root) | {f"s3://{name}": bucket.cat(name) for name in bucket.find("forget")}

    def pushed(run):
        with chdir(committed(run).root), Repo() as repo:
            repo.push(remote="store", run_cache=True)

    pushed(project.stages())
    shutil.rmtree(project.root / ".dvc" / "cache" / "runs")  # So this run's outputs are known only to the remote.
    samples.write_jsonl(project.root / "other.jsonl", samples.texts(40))
    other = {"sources": {"notes": {"path": "other.jsonl"}}}
    child = committed(in_workspace(project, "child", **other, **{"model.base": "registry:loom@1"}).stages())
    apart = committed(in_workspace(project, "apart", **other, **{"split.test": 0.3}).stages("train"), *STAGES[:4])
    before, registry = stored(), lmloom.Registry(project.root)
    identities = [registry.show(number)["identity"] for number in (1, 2)]
    places = ["artifacts/records/train", "artifacts/records/test", "artifacts/records/rejected", "artifacts/tokens"]
    places += ["artifacts/scores", "artifacts/report", "artifacts/events", ".dvc/cache", "s3://forget/dvc"]
    places += ["s3://forget/registry/loom/blobs", "s3://forget/registry/loom/versions/1/report", ".lmloom/models"]
    found = traces(before, llama)
    assert [place for place in places if not any(name.startswith(place) for name in found)] == []

    monkeypatch.chdir(project.root)
    listing = CliRunner().invoke(app, ["forget", "--group", CUSTOMER, "--dry-run"]).output
    assert stored() == before
    assert "Records: 9 in chats." in listing
    assert "loom@1  trained on them" in listing
    assert "loom@2  descends from a model that trained on them" in listing
    kinds = ("records", "tokens", "checkpoints", "DVC's cache", "DVC's remote", "registry's inputs", "report")
    assert [kind for kind in kinds if f"\n  {kind}  " not in listing] == []
    assert "cannot remove copies from these places: the sources themselves" in listing

    result = CliRunner().invoke(app, ["forget", "--group", CUSTOMER, "--yes"])
    assert (result.exit_code, result.output.splitlines()[-1]) == (0, "Forgotten. Later runs leave the records out.")
    assert traces(after := stored(), llama) == SOURCES
    assert registry.verify() == {"loom@1": [], "loom@2": []}
    assert [registry.show(number)["identity"] for number in (1, 2)] == identities
    for number, reason in {1: "made from records that have since been forgotten", 2: "through an ancestor"}.items():
        with pytest.raises(lmloom.UserError, match=reason):
            lmloom.reproduce(number, project=project.root)
    assert [name for name in before if name.startswith(("runs/apart", "mine")) and before[name] != after[name]] == []
    assert [(each.folder.parent / "workspace").read_text() for each in lmloom.checkpoints(project.root)] == ["apart"]
    for run, target in ((apart, "train"), (project, "mine.dvc")):
        with chdir(run.root), Repo() as repo:
            assert repo.status([target]) == {}
    assert len(child.records("train")) == child.metrics("ingest")["train"]

    with pytest.raises(lmloom.UserError, match="forgotten since the snapshot"):
        check_run(project.root, resume=True)
    shutil.rmtree(project.root / ".lmloom")  # As in a fresh clone, only the registry knows.
    pushed(project.stages())
    assert {name: project.metrics("ingest")[name] for name in ("read", "filtered", "rejected")} == {
        "read": 73, "filtered": 9, "rejected": 0
    }  # fmt: skip
    assert traces(stored(), llama) == SOURCES
    assert [row.get("saw_forgotten_records") for row in registry.versions()] == [True, True, None]
    assert lmloom.reproduce(3, project=project.root)["identical"]

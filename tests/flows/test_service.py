"""Scheduled retraining under `lmloom up`, with a real server and worker."""

import json
import subprocess
from urllib.request import Request, urlopen

import pymongo
import pytest
from prefect.states import Cancelling, Scheduled

import lmloom
from lmloom.base.processes import free_port
from lmloom.base.workspace import STAGES
from tests import samples
from tests.flows.service import connect, up, write_dotenv
from tests.projects import Project, is_gone, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.preloaded]
exhaustive = pytest.mark.exhaustive


def is_of(flow_run, record):
    return record.flow_run_id == flow_run.id


def test_up_recovers_a_dead_run_then_skips_and_a_typo_fails_once(project, webhook, gpt2):
    project.set({"model.base": str(samples.save_faulty_model(gpt2, project.root / "base"))})
    project.set({"model.trust_remote_code": True, "train.max_steps": 12, "train.checkpoint.steps": 2})
    with up(connect(project, webhook, FAULT="wait")) as service:
        run = service.workspace(service.start())
        wait_until(lambda: run.events("checkpoint"), 600, pause=0.2)
        write_dotenv(project, webhook)  # The next run does not wait to be killed.
        service.kill_worker()
        data = (project.root / "data.jsonl").rename(project.root / "moved")  # It must go on with its snapshot.
        wait_until(lambda: len(service.ended()) == 2, 600, pause=1)
        dead, recovered = service.ended()
        assert (dead.state.name, recovered.state.name) == ("Crashed", "Completed")
        assert 2 <= run.metrics("train")["resumed_from_step"] < 12
        assert [row["step"] for row in run.steps()] == list(range(1, 13))

        data.rename(project.root / "data.jsonl")
        assert service.end_of(service.start()).name == "Skipped"
        typo = service.start("loom", overrides={"train.lerning_rate": 1})
        assert service.end_of(typo).name == "Failed"
        assert [each.run_count for each in service.ended()] == [1, 1, 1, 1]
        tasks = {each.name: each.state_name for each in service.client.read_task_runs() if is_of(recovered, each)}
        assert tasks == dict.fromkeys(STAGES[1:3], "Cached") | dict.fromkeys(STAGES[3:], "Completed")

        artifacts = [each for each in service.client.read_artifacts() if is_of(recovered, each)]
        tables = {each.key: json.loads(each.data) for each in artifacts if each.type == "table"}
        perplexity = f"{run.metrics('evaluate')['perplexity']:.2f}"
        assert (tables["loom-metrics"][0]["Perplexity"], tables["loom-verdict"][0]["promoted"]) == (perplexity, True)
        assert {each.data for each in artifacts if each.type == "progress"} == {100}
        assert any(each.task_run_id and "tokens/s" in each.message for each in service.client.read_logs())
        page = service.url.replace("/api", f"/runs/flow-run/{recovered.id}")
        assert b"<html" in urlopen(Request(page, headers={"Accept": "text/html"})).read()
        assert "is already running in" in project.call("lmloom", "up", status=2)

    assert webhook.titles() == [
        *("started", "crashed", "started", "promoted", "finished"),
        *("started", "skipped", "stage failed"),
    ]
    assert perplexity in webhook.text("finished")
    assert webhook.text("finished").endswith(page)
    assert "Did you mean `learning_rate`" in webhook.text("stage failed")
    assert webhook.heartbeats == 2


@exhaustive
def test_a_schedule_promotes_then_skips_and_trains_when_documents_arrive(project, webhook, mongo_uri):
    project.set({"sources.notes": {"mongo": {"database": "nightly", "collection": "notes"}}, "split.test": 0.3})
    project.set({"retrain": {"cron": "* * * * *", "timezone": "Asia/Tokyo", "min_changes": 10}})
    project.set({"retrain.start_from": "production", "publish": None})
    with pymongo.MongoClient(mongo_uri) as client:
        client.nightly.notes.insert_many(samples.texts(60))
        with up(connect(project, webhook, MONGO_URI=mongo_uri)) as service:
            (schedule,) = service.client.read_deployment_by_name("lmloom/loom-retrain").schedules
            assert (schedule.schedule.cron, schedule.schedule.timezone) == ("* * * * *", "Asia/Tokyo")
            wait_until(lambda: webhook.heartbeats == 2, 900)
            assert "not changed since the last retraining" in webhook.text("skipped")
            assert [(each["version"], each["production"]) for each in lmloom.Registry(project.root).versions()] == [
                (1, True)
            ]
            client.nightly.notes.insert_many(samples.texts(20, start=60))
            wait_until(lambda: webhook.titles().count("finished") == 2, 900)
            project.set({"retrain.cron": "0 25 1 1 *"})
            wait_until(lambda: "Prefect cannot read `0 25 1 1 *`" in service.output())
            project.set({"retrain.cron": "0 5 1 1 *"})
            wait_until(lambda: "0 5 1 1 *" in service.output())
            project.set({"name": "renamed"})
            wait_until(lambda: "Paused the schedule of lmloom/loom-retrain" in service.output())
            assert not service.client.read_deployment_by_name("lmloom/loom-retrain").schedules[0].active
    second = lmloom.Registry(project.set({"name": "loom"}).root).show()
    assert (second["version"], second["verdict"]["gate"]["rival"]) == (2, "version 1")
    assert "beats version 1" in webhook.text("promoted")
    assert "From version 2 to 1" in (project.call("lmloom", "models", "rollback") and webhook.text("rolled back"))


@exhaustive
def test_a_cancelled_run_leaves_nothing_and_a_retried_one_keeps_its_snapshot(project, webhook):
    project.set({"train.max_steps": 600, "train.processes_per_node": 2, "train.checkpoint.steps": 1000})
    with up(connect(project, webhook)) as service:
        first = service.start()
        wait_until(lambda: service.workspace(first).events("progress"), 600)
        family = [*service.family("lmloom.trainer.launch.worker"), *service.family("stage", "train")]
        assert len(family) == 4, "two ranks, their launcher and the stage"
        assert service.end_of(service.start()).message == "Another retraining of this model is still running."
        service.client.set_flow_run_state(first.id, Cancelling())
        assert service.end_of(first).name == "Cancelled"
        wait_until(lambda: is_gone(family) and "cancelled" in webhook.titles())
        assert not (project.root / "registry").exists()
        step = service.workspace(first).events("checkpoint")[-1]["step"]

        second = service.start("loom")
        assert service.end_of(second).name == "Completed"
        assert 0 < service.workspace(second).metrics("train")["resumed_from_step"] == step < 600

        (project.root / "data.jsonl").write_text("replaced")
        service.client.set_flow_run_state(first.id, Scheduled(name="AwaitingRetry"), force=True)
        assert service.end_of(first).name == "Completed"
    assert service.workspace(first).weights() == service.workspace(second).weights()
    assert ("crashed" in webhook.titles(), webhook.titles().count("promoted")) == (False, 1)


@exhaustive
def test_neither_ctrl_c_nor_a_killed_worker_loses_a_step(project, webhook):
    connect(project.set({"train.max_steps": 1500, "train.checkpoint.steps": 5000}), webhook)
    with up(project) as service:
        run = service.workspace(service.start("loom"))
        wait_until(lambda: run.events("progress"), 600)
    (saved,) = run.events("checkpoint")
    (project.root / "data.jsonl").unlink()
    with up(project) as service:
        seen = len(run.events("progress"))
        wait_until(lambda: len(run.events("progress")) > seen, 600)
        service.family("worker", "start")[0].kill()
        wait_until(lambda: "finished" in webhook.titles(), 600)
    assert 0 < saved["step"] < run.metrics("train")["resumed_from_step"] == run.events("checkpoint")[1]["step"] < 1500
    assert f"Resumed from step {saved['step']:,}" in run.messages("info")
    assert webhook.titles().count("crashed") == 2


@exhaustive
def test_a_time_limit_is_retried_and_runs_without_a_promotion_are_reported(project, webhook):
    project.set({"notify.no_promotion_runs": 2, "publish.margin": 0.9, "retrain.min_changes": 0})
    project.set({"stages.tokenize": {"timeout_minutes": 0.001, "retries": 1, "retry_seconds": 0}})
    assert "raise stages.tokenize.timeout" in connect(project, webhook).call("lmloom", "run", "--retrain", status=1)
    project.set({"stages": None}).call("lmloom", "run", "--retrain")
    assert webhook.titles() == [
        *("started", "stage retried", "stage failed"),
        *("started", "declined", "no promotion", "finished"),
    ]


@exhaustive
@pytest.mark.parametrize("kind", ["s3", "folder"])
def test_a_second_clone_pulls_everything_from_the_remote(project, tmp_path, request, kind):
    project.call("lmloom", "init")
    project.call("dvc", "remote", "add", "--default", "store", "s3://dvc-cache/loom" if kind == "s3" else "../store")
    if kind == "s3":
        server = request.getfixturevalue("s3_server")
        server.client().mkdir("dvc-cache")
        project.call("dvc", "remote", "modify", "store", "endpointurl", server.url)
        (project.root / ".env").write_text(f"AWS_ACCESS_KEY_ID={server.KEY}\nAWS_SECRET_ACCESS_KEY={server.SECRET}\n")
    for command in (["add", "--force", "."], ["commit", "--message", "Add a remote"], ["clone", ".", "../second"]):
        subprocess.run(["git", *command], cwd=project.root, check=True, capture_output=True)
    project.call("lmloom", "run", "--name", "first")

    second = Project(tmp_path / "second")
    second.call("lmloom", "run", *(["--name", "fresh"] if kind == "s3" else []))
    run = second.workspace("fresh") if kind == "s3" else second
    assert [event["stage"] for event in run.events("started")] == ["snapshot", "publish"], run.warnings()
    assert run.weights() == project.workspace("first").weights()
    assert "without `dvc p" not in run.warnings() + project.workspace("first").warnings()

    down = ("endpointurl", f"http://127.0.0.1:{free_port()}") if kind == "s3" else ("url", "data.jsonl/no folder")
    second.call("dvc", "remote", "modify", "store", *down)
    output = second.call("lmloom", "run", "--set", "split.test=0.2", "--until", "ingest")
    assert "goes on without `dvc push`" in output


@exhaustive
def test_disk_use_levels_off_over_twenty_cycles(project, webhook, tmp_path):
    project.set({"retrain": {"start_from": "production"}, "publish.promote": "always"})
    connect(project.set({"train.max_steps": 2, "train.samples": {"prompts": ["The"], "max_new_tokens": 1}}), webhook)
    sizes, environment = [], {"DVC_SITE_CACHE_DIR": str(tmp_path / "site")}
    for cycle in range(20):
        samples.write_jsonl(project.root / "data.jsonl", samples.texts(60, start=5 * cycle))
        assert "warning: The clean-up failed" not in project.call("lmloom", "run", "--retrain", **environment)
        if cycle == 0:
            lmloom.Registry(project.root).pin(1)
        sizes.append(int(subprocess.check_output(["du", "-sk", tmp_path]).split()[0]))
    print("kB after each cycle:", sizes)
    assert max(sizes[14:]) - sizes[13] < 0.2 * (sizes[1] - sizes[0])
    registry = lmloom.Registry(project.root)
    assert [each["version"] for each in registry.versions()] == [1, *range(10, 21)]
    assert not any(registry.verify().values())

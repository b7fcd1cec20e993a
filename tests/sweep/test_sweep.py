"""Whole sweeps, through the command, Prefect and DVC."""

import json
import math
import shlex
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from prefect.client.schemas.filters import TaskRunFilter

import lmloom
from lmloom.base.locks import is_held
from lmloom.base.workspace import Workspace
from lmloom.flows.service.prefect_server import client_of
from lmloom.flows.sweep.plan import check_sweep, trials_of
from tests import samples
from tests.flows.service import connect, up
from tests.preferences.planted import pair, project_of
from tests.projects import Project, wait_until

pytestmark = pytest.mark.slow
RATE = "train.learning_rate"


def started(project, stage):
    """The workspaces in which the stage has run, once for each time."""
    runs = map(Project, sorted(project.root.glob("runs/*")))
    return [run.root.name for run in runs for event in run.events("started") if event["stage"] == stage]


def result_of(project, **environment):
    with project.start("lmloom", "sweep", "--json", errors=subprocess.PIPE, **environment) as process:
        output, said = process.communicate(timeout=600)
    assert (process.returncode, "Traceback" in said) == (0, False), said
    return json.loads(output), said


def bits_per_byte(trial):
    """On the validation records, by plain transformers, in the evaluation's sliding window of 32 tokens."""
    import torch
    from transformers import GPT2LMHeadModel, PreTrainedTokenizerFast

    folder = trial.artifacts / "model"
    model, tokenizer = GPT2LMHeadModel.from_pretrained(folder), PreTrainedTokenizerFast.from_pretrained(folder)
    texts, nats = [each["text"] for each in trial.records("validation") if not each["near_copy"]], 0.0
    for ids in (torch.tensor([*tokenizer(text).input_ids, tokenizer.eos_token_id]) for text in texts):
        for start in range(0, max(len(ids) - 16, 1), 16):
            window = ids[start : start + 32]
            losses = torch.nn.functional.cross_entropy(model(window[None]).logits[0, :-1], window[1:], reduction="none")
            nats += losses[15 if start else 0 :].sum().item()
    return nats / math.log(2) / sum(len(text.encode()) for text in texts)


@pytest.mark.preloaded
def test_six_trials_tokenize_once_survive_a_kill_and_a_divergence_and_store_one_version(
    project, webhook, gpt2, prefect_server
):
    data, rates = project.root / "data.jsonl", [3e-3, 1e-2, 1e30, 6e-3, 1e-9, 8e-3]
    samples.write_jsonl(data, samples.texts(300))
    project.set({"model.base": str(samples.save_faulty_model(gpt2, project.root / "base"))})
    project.set({"model.trust_remote_code": True, "train.max_steps": 40, "split": {"validation": 0.05, "test": 0.05}})
    connect(project, webhook, FAULT="wait", FAULT_IN="sweep-trial-2")
    with (project.root / "params.yaml").open("a") as file:
        file.write(f"sweep: {{over: {{{RATE}: {rates}}}}}\n")
    trials = {number: Project(project.root / "runs" / f"sweep-trial-{number}") for number in range(1, 7)}

    with project.start("lmloom", "sweep", output=subprocess.DEVNULL, **prefect_server) as process:
        wait_until(lambda: trials[2].events("progress") or process.poll() is not None, pause=0.2)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    wait_until(lambda: not is_held(Workspace.at(trials[2].root).activity))
    assert {each["run"]: each["state"] for each in lmloom.runs(project.root)}["sweep"] == "stopped in trials"
    connect(project, webhook)
    samples.write_jsonl(data, samples.texts(330))  # The sweep keeps the records that it began with.
    result, said = result_of(project, **prefect_server)

    assert "Resuming on the same data. 1 of 6 trials had ended." in said
    assert started(project, "ingest") == started(project, "tokenize") == ["sweep-trial-1"]
    assert started(project, "train").count("sweep-trial-1") == 1 and "sweep" not in started(project, "train")
    assert started(project, "evaluate") == started(project, "publish") == ["sweep"]
    assert trials[2].metrics("train")["resumed_from_step"] > 0 and result["metrics"]["ingest"]["read"] == 300

    found = {each["number"]: each for each in result["trials"]}
    assert [found[number]["state"] for number in (3, 5)] == ["failed", "stopped"]
    assert "is not finite" in found[3]["reason"]
    expected = {number: bits_per_byte(trials[number]) for number in found if found[number]["state"] == "finished"}
    assert len(expected) == 4 and {number: found[number]["figure"] for number in expected} == pytest.approx(expected)
    assert list(found)[:4] == sorted(expected, key=expected.get) and result["winner"] == min(expected, key=expected.get)
    assert shlex.split(result["set"]) == ["--set", f"{RATE}={rates[result['winner'] - 1]}"]
    assert ElementTree.parse(result["plot"]).getroot().tag.endswith("svg")

    (version,) = lmloom.Registry(project.root).versions()
    assert (version["version"], version["production"], result["promoted"]) == (1, True, True)
    assert project.workspace("sweep").weights() == trials[result["winner"]].weights()
    assert all(each.is_finished for each in lmloom.checkpoints(project.root))
    assert {"sweep", "sweep-trial-5"} <= {each["run"] for each in lmloom.runs(project.root)}
    assert "stage failed" not in webhook.titles() and result["set"] in webhook.text("finished")
    with client_of(prefect_server["PREFECT_API_URL"]) as client:
        last = TaskRunFilter(name={"any_": ["trial 6: train"]})
        (task,) = wait_until(lambda: client.read_task_runs(task_run_filter=last), pause=1)
    assert task.flow_run_id, "a trial's thread has the flow's context"


def test_a_sweep_is_checked_before_anything_starts(project):
    lmloom.init(project.root)
    with pytest.raises(lmloom.UserError, match="nothing to try"):
        lmloom.sweep(project.root)
    with pytest.raises(lmloom.UserError, match=r"sweep\.over: train\.lr: unknown key\. Did you mean `learning_rate`"):
        lmloom.sweep(project.root, overrides={"sweep.over": {"train.lr": [1, 2]}})
    with pytest.raises(lmloom.UserError, match="judged by `bits_per_byte` and others by `preference`"):
        lmloom.sweep(project.root, overrides={"sweep.over": {"train.objective": ["sft", "dpo"]}})
    assert not (project.root / "runs").exists()

    project.set({"sweep.over.seed": [1, 2]})
    own = check_sweep(project.root, overrides={"sweep": {"over": {RATE: [-1, 0.1]}}})
    assert [(each.overrides, each.state) for each in trials_of(own)] == [
        ({RATE: -1}, "failed"),
        ({RATE: 0.1}, "waiting"),
    ]
    assert own.params.publish.promote == "gate"
    assert check_sweep(project.root, overrides={"train.epochs": 2}).params.publish.promote == "never"
    assert check_sweep(project.root, overrides={"sweep.parallel": 2}).workspace.root.name == "sweep"


@pytest.mark.exhaustive
def test_trials_run_side_by_side_stop_on_ctrl_c_and_are_not_trained_twice(project):
    lmloom.init(project.set({"train.max_steps": 150, "sweep": {"over.seed": [1, 2], "parallel": 2}}).root)
    trials = [Project(project.root / "runs" / f"sweep-trial-{number}") for number in (1, 2)]
    with project.start("lmloom", "sweep") as process:
        wait_until(lambda: all(each.events("progress") for each in trials) or process.poll() is not None)
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=120)[0]
    assert (process.returncode, "Traceback" in said) == (1, False), said
    said = project.call("lmloom", "sweep")
    assert all(each.metrics("train")["resumed_from_step"] for each in trials)
    assert "Trial  seed  Bits per byte  State" in said and "Its settings     --set seed=" in said
    before = started(project, "train")
    assert result_of(project)[0]["version"] == 1 and started(project, "train") == before


@pytest.mark.exhaustive
def test_the_deployment_runs_a_sweep(project, webhook):
    with up(connect(project.set({f"sweep.over.{RATE}": [1e30, 3e-3]}), webhook)) as service:
        assert service.end_of(service.start("loom-sweep")).is_completed(), service.output()
        assert [each.name for each in service.client.read_task_runs() if each.state.is_failed()] == ["trial 1: train"]
        assert "loom-trials" in [each.key for each in service.client.read_artifacts()]
    assert lmloom.Registry(project.root).show()["params"]["train"]["learning_rate"] == 3e-3


@pytest.mark.exhaustive
def test_a_sweep_over_dpo_and_kto_is_decided_by_preference(tmp_path, llama):
    over = {"train.objective": ["dpo", "kto"], RATE: [1e-7, 3e-3]}
    settings = {"sweep": {"over": over, "stop_early": False}, "evaluate.answers.max_records": 0}
    project = project_of(tmp_path / "project", llama, "sft", [pair(n) for n in range(100)], settings)
    lmloom.init(project.root)
    result = result_of(project)[0]
    figures = [each["figure"] for each in result["trials"]]
    assert (result["decide_by"], result["overrides"][RATE], result["promoted"]) == ("preference", 3e-3, True)
    assert figures == sorted(figures, reverse=True) and figures[1] > figures[2] + 0.01
    assert "Preference" in Path(result["plot"]).read_text()

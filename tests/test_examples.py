"""Each recipe as `lmloom init` writes it, on a tiny model. tests/test_install.py runs `quickstart`.

In CI a recipe's stages run in this process, on one device. With --exhaustive it also runs as written, as a flow.
"""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import nbformat
import pytest
from nbclient import NotebookClient
from openpyxl import load_workbook
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmloom
from lmloom.params.load import dump, load
from tests import samples
from tests.projects import CHECKOUT, SHORT_SAMPLES, Project, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.preloaded]
SMALL = {"train.max_steps": 6, "evaluate.stride": 1024, "publish.promote": "always"}
# A new model is far larger than the tiny bases, and gains much from its first steps.
FEW_STEPS = {"train.max_steps": 3, "train.validation.max_rows": 4}


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.exhaustive)])
def as_flow(request):
    if not request.param:
        request.getfixturevalue("in_process")
    return request.param


def example(tmp_path, name):
    assert "README.md" in lmloom.init(tmp_path / name, example=name)
    return Project(tmp_path / name)


def run(project, as_flow):
    if as_flow:
        project.call("lmloom", "run")
    else:
        on_one_device = {"strategy": "single", "processes_per_node": None, "samples": SHORT_SAMPLES}
        project.set({"train": on_one_device, "tokenize.workers": 1}).stages()
    scores = project.metrics("evaluate")
    assert (
        scores["perplexity"]
        < (scores["base"] or {"perplexity": project.metrics("tokenize")["vocab_size"]})["perplexity"]
    )


def shorten(path, lines):
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:lines]))


def test_offline(tmp_path, as_flow):
    lmloom.init(tmp_path, example="offline")
    project = Project(tmp_path)
    shorten(project.root / "data" / "python-reference.jsonl", 100)
    run(project.set(FEW_STEPS), as_flow)
    assert project.metrics("evaluate")["base"] is None


def test_wikitext(tmp_path, gpt2, webhook, as_flow):
    project, hub = example(tmp_path, "wikitext"), tmp_path / "hub"
    for number, split in enumerate(("train", "validation", "test")):
        articles = (["", f" = Loom {n} = \n", "", f" {samples.sentences(n, 12)} \n"] for n in range(number, 36, 3))
        samples.write_jsonl(hub / f"{split}.jsonl", [{"text": line} for lines in articles for line in lines])
    (hub / "README.md").write_text("---\nconfigs:\n- config_name: wikitext-2-raw-v1\n  data_dir: .\n---\n")
    (project.root / ".env").write_text(f"LMLOOM_NOTIFY={webhook.url}\n")
    project.set({"sources.wikitext.dataset": str(hub), "model": {"base": str(gpt2), "max_length": 64}, **SMALL})
    run(project.set({"train.learning_rate": 0.003}), as_flow)
    assert project.metrics("train")["strategy"] == ("deepspeed stage 2" if as_flow else "single")
    assert project.metrics("ingest")["test"] == 12
    assert (
        json.loads((project.artifacts / "logs" / "samples.jsonl").read_text().splitlines()[-1])["prompt"]
        == "Once upon a time"
    )
    assert list(project.artifacts.glob("**/*.wandb"))
    if as_flow:
        assert "Test perplexity" in webhook.messages[-1]["message"]


def test_mongo(tmp_path, mongo_uri, monkeypatch, as_flow):
    monkeypatch.setattr("lmloom.api.estimate._MEASURING_SECONDS", 0.01)
    project = example(tmp_path, "mongo")
    for path in (project.root / "data").iterdir():
        shorten(path, 150)  # The first hundred pages go to the archive.
    assert "MONGO_URI is not set" in project.call(sys.executable, "load_sample.py", status=1)
    (project.root / ".env").write_text(f"MONGO_URI={mongo_uri}\n")
    project.call(sys.executable, "load_sample.py")
    assert project.call(sys.executable, "load_sample.py").count(": 0 documents added") == 3

    tuning = (project.root / "params.yaml").read_text()
    (project.root / "params.yaml").write_text(dump(load(project.root / "pretrain.yaml", SMALL | FEW_STEPS)[1]))
    run(project, as_flow)
    assert project.metrics("train")["strategy"] == ("deepspeed stage 1" if as_flow else "single")
    assert project.metrics("tokenize")["vocab_size"] == 2048
    assert (
        0
        < project.metrics("ingest")["read"]
        < len((project.root / "data" / "python-reference.jsonl").read_text().splitlines())
    )

    (project.root / "params.yaml").write_text(tuning)
    run(project.set({**SMALL, **FEW_STEPS, "evaluate.answers.max_new_tokens": 4}), as_flow)
    manifest = (project.root / "registry" / "docs-bot" / "versions" / "1" / "manifest.json").read_text()
    assert "registry:docs-base@1" in manifest
    assert "0 3 * * *" in {each.subject: each.message for each in lmloom.check(project.root)}["retrain"]


def test_mixture(tmp_path, as_flow):
    project = example(tmp_path, "mixture")
    for path in (project.root / "data").iterdir():
        shorten(path, 60)
    letters = sorted({each for path in (project.root / "data").iterdir() for each in path.read_text() if each.strip()})
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *letters,
        *(f"##{each}" for each in letters if each.isascii()),
    ]
    (project.root / "vocab.txt").write_text("\n".join(words))
    project.set({"tokenize.tokenizer": "vocab.txt", "model.max_length": 32, "split.test": 0.1, **SMALL, **FEW_STEPS})
    run(project.set({"train": {"processes_per_node": 2, "precision": "bf16"}}), as_flow)
    trained = project.metrics("train")
    assert trained["strategy"] == ("ddp" if as_flow else "single")
    assert (trained["precision"], trained["micro_batch_size"]) == ("bf16", 4)
    assert set(project.metrics("evaluate")["sources"]) == set(trained["epochs"]) == {"weather", "cooking", "english"}
    assert list(project.artifacts.glob("tensorboard/**/events.*"))
    assert AutoTokenizer.from_pretrained(project.artifacts / "model").tokenize("今天") == ["今", "天"]


def test_chat_lora(tmp_path, llama, as_flow):
    project = example(tmp_path, "chat-lora")
    shorten(project.root / "data" / "python-chats.jsonl", 120)
    project.set({"model": {"base": str(llama), "max_length": 64}, "tokenize.max_lost": 1, **SMALL})
    run(project.set({"train.learning_rate": 0.01, "evaluate.answers.max_new_tokens": 4}), as_flow)
    merged = AutoModelForCausalLM.from_pretrained(project.artifacts / "model")
    assert not any("lora" in name for name, _ in merged.named_parameters())
    assert samples.tokenizer().convert_tokens_to_ids("<|im_end|>") in merged.generation_config.eos_token_id
    assert (project.artifacts / "adapter" / "adapter_model.safetensors").exists()


def test_routing(tmp_path, llama, as_flow):
    project, categories = example(tmp_path, "routing"), ("wool", "silk", "flax", "yarn")
    assert "README.md says where" in project.call(sys.executable, "sample.py", "train.csv", status=1)
    rows = [f'"{samples.sentences(n, 1)} {n}, {categories[n % 4]}",{categories[n % 4]}\n' for n in range(120)]
    (project.root / "train.csv").write_text("text,category\n" + "".join(rows))
    assert "data/train.csv: 64 questions" in project.call(sys.executable, "sample.py", "train.csv")
    project.set({"model": {"base": str(llama), "max_length": 64}, "evaluate.answers.max_new_tokens": 8})
    project.set({"train": {"learning_rate": 0.01, "epochs": 20, "global_batch_size": 8}})
    run(project.set({"ingest.near_duplicates": 1}), as_flow)
    verdict = project.metrics("publish")
    assert (verdict["promoted"], verdict["gate"]["decided_by"]) == (True, "exact_match"), verdict["reason"]


def test_preferences(tmp_path, llama, as_flow):
    def prompts(*splits):
        return {json.loads(each["messages"])[0]["content"] for split in splits for each in project.records(split)}

    project = example(tmp_path, "preferences")
    shorten(project.root / "data" / "python-pairs.jsonl", 120)
    small = {"tokenize.max_lost": 1, "evaluate.answers.max_new_tokens": 2, "train.learning_rate": 0.01, **SMALL}
    second = (project.root / "params.yaml").read_text()
    (project.root / "params.yaml").write_text((project.root / "sft.yaml").read_text())
    run(project.set({"model.base": str(llama), **small}), as_flow)
    imitated = prompts("train")

    (project.root / "params.yaml").write_text(second)
    project.set(small | {"train.max_steps": None, "train.epochs": 4, "train.samples": SHORT_SAMPLES})
    project.call("lmloom", "run") if as_flow else project.stages()
    assert imitated == prompts("train")
    assert project.metrics("publish")["gate"]["left_out"]["trained_on"] == 0
    assert "Continuing the adapter of registry:python-sft" in project.messages("info")
    first, *_, last = project.steps()
    assert last["loss"] < first["loss"] == pytest.approx(0.693147, abs=1e-5), "the first version is the reference"


def test_the_practice_workbook_has_tickets_of_the_chosen_categories(tmp_path):
    categories = ("card_arrival", "request_refund", "atm_support")
    (tmp_path / "train.csv").write_text("text,category\n" + "".join(f"Ask {n},{categories[n % 3]}\n" for n in range(9)))
    script = CHECKOUT / "examples" / "routing" / "tickets.py"
    assert "6 tickets" in Project(tmp_path).call(sys.executable, script, "train.csv")
    header, *rows = load_workbook(tmp_path / "tickets.xlsx").active.values
    assert header == ("Ticket ID", "Created", "Customer message", "Category", "Agent")
    assert {row[2:4] for row in rows} >= {("Ask 0", "Card delivery"), ("Ask 1", "Refund")}


def notebook(tmp_path, **changes):
    project = example(tmp_path, "notebook")
    samples.save_model("gpt_neo", tmp_path / "neo")
    text = (project.root / "train.ipynb").read_text()
    tiny = {"EleutherAI/gpt-neo-125m": str(tmp_path / "neo"), ": 256": ": 64", "5e-5": "3e-3", "[:200]": "[:60]"}
    for old, new in (tiny | changes).items():
        assert old in text
        text = text.replace(old, new)
    return project, NotebookClient(
        nbformat.reads(text, 4),
        timeout=900,
        resources={"metadata": {"path": project.root}},
        extra_arguments=["--IPKernelApp.exec_lines=import gc; gc.set_threshold(100_000)"],  # As in conftest.py.
        shutdown_kernel="immediate",  # Unloading torch and Prefect takes seconds.
    )


def shown(cell):
    return "".join(each.get("text") or each.get("data", {}).get("text/plain", "") for each in cell.outputs)


ON_ONE_DEVICE = {r"\"deepspeed\"": r"\"single\"", r"per_node\": 2": r"per_node\": 1"}


@pytest.mark.parametrize(
    ("changes", "devices"),
    [(ON_ONE_DEVICE, "single on 1"), pytest.param({}, "deepspeed stage 2 on 2", marks=pytest.mark.exhaustive)],
    ids=["on one device", "as written"],
)
def test_notebook(tmp_path, changes, devices):
    project, client = notebook(tmp_path, **changes)
    cells = [each for each in client.execute().cells if each.cell_type == "code"]
    assert all(word in shown(cells[2]) for word in (f"{devices} x cpu", "\rtrain     step 8/8", "Test perplexity"))
    assert shown(cells[3]).startswith("A class is")
    assert shown(cells[4]) == "'<|pad|>'"
    assert not any(each.get("name") == "stderr" for cell in cells for each in cell.outputs)
    assert load(project.root / "params.yaml")[0].name == "neo-notes"


@pytest.mark.exhaustive
def test_the_notebooks_stop_button_saves_a_checkpoint_and_the_cell_then_resumes(tmp_path):
    project, client = notebook(tmp_path, **{'max_steps\\": 8': 'max_steps\\": 400'})
    client.allow_errors = True
    with client.setup_kernel(), ThreadPoolExecutor() as thread:
        for index in (1, 3):
            client.execute_cell(client.nb.cells[index], index)

        def interrupt():
            wait_until(lambda: any(Project(each).events("progress") for each in project.root.glob("runs/*")))
            os.killpg(client.km.provisioner.pgid, signal.SIGINT)  # As Jupyter does.

        thread.submit(interrupt)
        stopped = client.execute_cell(client.nb.cells[5], 5)
        assert [each.ename for each in stopped.outputs if each.output_type == "error"] == ["KeyboardInterrupt"]
        (step,) = project.checkpoints()
        assert 0 < step < 400
        assert "Test perplexity" in shown(client.execute_cell(client.nb.cells[5], 5))
    assert project.workspace("*").metrics("train")["resumed_from_step"] == step


def test_no_example_is_left_without_a_test():
    names = {"wikitext", "mongo", "mixture", "chat-lora", "routing", "preferences", "notebook", "offline", "quickstart"}
    assert {path.name for path in (CHECKOUT / "examples").iterdir()} == names

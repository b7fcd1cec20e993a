"""From params to a GGUF file that answers in llama-server and in Ollama, through llama.cpp's own programs."""

import re
import shutil
import sys
import threading

import psutil
import pyarrow.parquet as pq
import pytest

import lmloom
from lmloom import UserError
from lmloom.base.events import Events
from lmloom.base.processes import free_port
from lmloom.base.workspace import STAGES, Workspace
from lmloom.evaluation.answers.server import Server
from lmloom.exports import llama_cpp
from lmloom.exports.llama_cpp import CONVERTER, QUANTIZER, SERVER
from lmloom.params.export import ExportSettings
from lmloom.params.load import load
from tests import samples
from tests.exports import engines
from tests.projects import Project
from tests.servers import serving

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_process")]
LABELS = {"red wool": "wool", "fine linen": "flax"}
# Stands in for the converter and the quantizer. It copies a good file, and zeroes the end of the weights.
SPOILING = """#!{python}
import pathlib, sys
target = next(each for each in reversed(sys.argv) if each.endswith(".gguf"))
pathlib.Path(target).write_bytes(pathlib.Path({good!r}).read_bytes()[:-18_000] + bytes(18_000))
"""


@pytest.fixture(scope="module")
def convertible(tmp_path_factory):
    return engines.save_model(tmp_path_factory.mktemp("convertible"))


@pytest.fixture
def project(tmp_path, convertible):
    project = Project.create(tmp_path / "project", convertible)
    rows = [{"messages": samples.chat(f"{n} {text}", label)} for n in range(50) for text, label in LABELS.items()]
    samples.write_jsonl(project.root / "data.jsonl", rows)
    settings = {"split": {"validation": 0, "test": 0.25}, "ingest.near_duplicates": False, "model.max_length": 64}
    settings |= {"train.max_steps": 60, "train.learning_rate": 0.01, "train.global_batch_size": 4}
    return project.set(settings | {"evaluate.answers.max_new_tokens": 8, "publish.decide_by": "exact_match"})


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def pins(project):
    return {name: (project.artifacts / "snapshot" / f"{name}.json").read_text() for name in STAGES[1:-1]}


def exported(project, settings):
    """As DVC would after a change to `export`, it runs only the last two stages."""
    before = pins(project)
    after = pins(project.set(settings).stages("snapshot"))
    assert [name for name in before if before[name] != after[name]] == ["evaluate"]
    return project.stages(start="evaluate").metrics("publish")


def with_file(project, content):
    """Publishes the same weights again, as if evaluate had exported this file."""
    (folder := project.artifacts / "scores" / "gguf").mkdir(exist_ok=True)
    (folder / "model.gguf").write_text(content)
    return project.stages(start="publish").metrics("publish")


def check_in_ollama(project, version, home):
    tokenizer = lmloom.load(project=project.root)[1]
    with engines.running_ollama(home) as ollama:
        ollama.create("loom", version / "gguf" / "Modelfile")
        for row in pq.read_table(project.artifacts / "scores" / "model_answers.parquet").to_pylist()[:4]:
            reply = ollama.chat("loom", turns := samples.chat(row["prompt"]), options={"num_thread": 1})
            assert (reply["message"]["content"].strip(), reply["done_reason"]) == (row["answer"], "stop")
            prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
            assert reply["prompt_eval_count"] == len(prompt), "there is one BOS token"
        dialogue = samples.chat("a", 'b "{{"', "c", "d", "e")
        for turns in (dialogue, [{"role": "system", "content": "s"}, *dialogue]):
            reply = ollama.chat("loom", turns, options={"num_thread": 1}, _debug_render_only=True)
            wanted = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
            assert "<s>" + reply["_debug_info"]["rendered_template"] == wanted


def test_a_quantized_file_is_judged_shipped_and_answers_in_ollama(project, tmp_path, monkeypatch):
    engines.require(CONVERTER, QUANTIZER, SERVER, "ollama")
    assert project.stages().metrics("publish")["promoted"]
    assert "export" not in pins(project)["evaluate"] and "exports" not in project.metrics("evaluate")
    with monkeypatch.context() as patch, serving(lambda path, body: (502, {})) as proxy:
        patch.setenv("http_proxy", f"http://127.0.0.1:{proxy}")
        patch.delenv("no_proxy", raising=False)
        patch.delenv("NO_PROXY", raising=False)
        patch.setenv("LLAMA_ARG_CHAT_TEMPLATE", "llama2")
        verdict = exported(project, {"export": {"formats": ["gguf"], "quantize": "q8_0"}})
    assert not [each for each in psutil.Process().children() if each.name() == SERVER]
    assert (verdict["version"], verdict["promoted"]) == (2, True)
    assert verdict["reason"] == "it has the weights of version 1, and other exported files"
    assert pins(project) == pins(project.stages("snapshot")), "the next run has nothing to do"

    figures, version = project.metrics("evaluate"), project.root / "registry/loom/versions/2"
    assert figures["exports"]["gguf"]["answers"] == figures["answers"]
    assert figures["answers"]["exact_match"] == figures["answers"]["stops"] == 1
    assert (version / "gguf/model.gguf").stat().st_size < (version / "model/model.safetensors").stat().st_size / 2
    registry = lmloom.Registry(project.root)
    assert {"gguf/model.gguf", "gguf/Modelfile"} <= set(registry.show()["files"])
    assert registry.verify(2) == {"loom@2": []}
    check_in_ollama(project, version, tmp_path)

    for name in (CONVERTER, QUANTIZER):
        text = SPOILING.format(python=sys.executable, good=str(version / "gguf/model.gguf"))
        program(project.root / "llama.cpp" / name, text)
    verdict = exported(project, {"export.quantize": "Q4_0", "export.llama_cpp": "llama.cpp"})
    assert (verdict["version"], verdict["promoted"], verdict["held"]) == (3, False, False)
    assert re.match(r"its GGUF Q4_0 file has lost too much: in `\w+` it is 100.0 points worse", verdict["reason"])
    version, result = version.with_name("3"), lmloom.RunResult.of(Workspace.home(project.root), "loom", "publish")
    row = r"<th>New model</th><th>GGUF Q4_0</th>.*<th>Accuracy</th><td>100.0%</td><td>0.0%</td>"
    assert re.search(row, (version / "report.html").read_text(), re.S)
    assert "| Accuracy | 100.0% | 0.0% | 0.0% |" in (version / "README.md").read_text()
    assert "accuracy 0% against the model's 100%" in result.rows()["GGUF Q4_0"]

    first = project.set({"name": "other"}).stages(start="publish").metrics("publish")
    assert (first["gate"]["rival"], first["promoted"], first["reason"]) == ("its base", False, verdict["reason"])
    assert project.set({"publish.max_regression": 1}).stages(start="publish").metrics("publish")["promoted"]
    project.set({"name": "loom", "publish.min_documents": 1000}).stages(start="publish")
    assert "too few test conversations to show that its GGUF Q4_0 file" in project.messages("held")


def test_check_tries_the_real_converter_on_the_config_and_the_tokenizer(project, monkeypatch):
    engines.require()
    monkeypatch.setattr("lmloom.api.estimate.estimate", lambda *_: "")
    findings = lmloom.check(project.set({"export.formats": ["gguf"], "tokenize.added_tokens": ["linen"]}).root)
    assert [each.message for each in findings if each.error] == []
    assert "suit GGUF F16" in next(each.message for each in findings if each.subject == "export")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "cause"),
    [("llama", "pre-tokenizer was not recognized"), ("gpt_neo", "GPTNeoForCausalLM is not supported")],
)
def test_check_names_a_model_that_the_converter_does_not_know(project, tmp_path, family, cause):
    engines.require()
    project.set({"export.formats": ["gguf"], "model.base": str(samples.save_model(family, tmp_path / "base"))})
    (finding,) = [each for each in lmloom.check(project.root) if each.error]
    assert (finding.subject, cause in finding.message, "Traceback" in finding.message) == ("export", True, False)


def test_a_missing_or_failing_tool_stops_the_run_before_training(project, monkeypatch):
    monkeypatch.setenv("PATH", str(tools := project.root / "tools"))
    project.set({"export": {"formats": ["gguf"], "quantize": "q4_k_m"}})
    for name in (CONVERTER, SERVER, QUANTIZER):
        with pytest.raises(UserError, match=f"export.formats: llama.cpp's {name} is not on the PATH"):
            project.stages()
        if name == SERVER:
            (failed,) = [each.message for each in lmloom.check(project.root) if each.error]
            assert [each in failed for each in (CONVERTER, SERVER, QUANTIZER)] == [False, True, True]
        program(tools / name, f"#!{sys.executable}\nraise SystemExit('It is unknown.')")
    with pytest.raises(UserError, match=r"(?s)convert_hf_to_gguf.py cannot convert this model.*It is unknown"):
        project.stages()
    assert not lmloom.checkpoints(project.root)
    assert ["It is unknown" in each.message for each in lmloom.check(project.root) if each.error] == [True]
    with (
        pytest.raises(UserError, match=r"(?s)cannot load the GGUF file.*It is unknown"),
        llama_cpp.running_server(tools, 256),
    ):
        pass


def test_ctrl_c_does_not_wait_for_the_answers_that_an_interrupted_server_leaves_open():
    is_asked, may_end, ended = threading.Event(), threading.Event(), []

    def ask(number):
        if number:
            is_asked.set()
            return ended.append(may_end.wait(60))
        is_asked.wait(60)
        raise KeyboardInterrupt

    server = Server(f"http://127.0.0.1:{free_port()}/v1", "model", "", 1, "", "", is_own=True)
    with pytest.raises(KeyboardInterrupt):
        list(server.each(ask, [0, 1], "answer", Events("evaluate", lambda event: None)))
    assert not ended
    may_end.set()


def test_bad_settings_are_named(project):
    for settings, message in [
        ({"formats": ["gguf"], "quantize": "q4_km"}, "`Q4_K_M`"),
        ({"quantize": "q8_0"}, "formats"),
    ]:
        with pytest.raises(UserError, match=f"export.quantize.*{message}"):
            load(project.root / "params.yaml", {"export": settings})
    assert ExportSettings(formats=["gguf", "gguf"], quantize="f16") == ExportSettings(formats=["gguf"])


def test_other_exported_files_wait_for_approval_and_do_not_bring_back_weights_that_were_turned_down(project):
    settings = {"publish.promote": "always", "train.max_steps": 1, "evaluate.answers.max_new_tokens": 1}
    registry = lmloom.Registry(project.set(settings).stages().root)
    assert "awaits_approval" in with_file(project.set({"publish.promote": "approve"}), "a")
    assert registry.approve(2) == registry.show()["version"] == 2
    shutil.rmtree(project.artifacts / "scores" / "gguf")
    assert project.set({"publish.promote": "always", "train.max_steps": 2}).stages().metrics("publish")["version"] == 3
    registry.rollback()
    verdict = with_file(project, "b")
    assert (verdict["version"], verdict["held"]) == (4, True)
    assert "the weights of version 3, which a person has turned down" in verdict["reason"]
    registry.delete(4)
    assert not (project.root / "registry/loom/versions/4").exists()


@pytest.mark.exhaustive
@pytest.mark.parametrize("template", ["plain", "chatml"])
def test_both_engines_follow_the_built_in_templates(project, tmp_path, template):
    engines.require(CONVERTER, SERVER, "ollama")
    figures = project.set({"export.formats": ["gguf"], "tokenize.template": template}).stages().metrics("evaluate")
    assert figures["exports"]["gguf"]["agreement"] == figures["answers"]["exact_match"] == 1
    check_in_ollama(project, project.root / "registry/loom/versions/1", tmp_path)


@pytest.mark.exhaustive
def test_llama_server_reads_the_models_tool_calls(project):
    engines.require()
    parameters = {"type": "object", "properties": {"yarn": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "spin", "description": "", "parameters": parameters}}]
    call = {"type": "function", "function": {"name": "spin", "arguments": {"yarn": "wool"}}}
    answer = {"role": "assistant", "content": "", "tool_calls": [call]}
    rows = [{"messages": [*samples.chat(f"{n} red wool"), answer], "tools": tools} for n in range(60)]
    samples.write_jsonl(project.root / "data.jsonl", rows)
    settings = {"tokenize.template": "chatml", "model.max_length": 768, "train.max_steps": 120, "publish": None}
    project.set(settings | {"export.formats": ["gguf"], "train.global_batch_size": 1, "evaluate": None})
    figures = project.stages("evaluate").metrics("evaluate")
    assert figures["exports"]["gguf"]["answers"]["tool_calls"] == figures["answers"]["tool_calls"] == 1


@pytest.mark.exhaustive
def test_a_model_of_plain_text_has_only_to_load_unless_it_is_quantized(project):
    engines.require()
    samples.write_jsonl(project.root / "data.jsonl", samples.texts(60))
    project.set({"export.formats": ["gguf"], "train.max_steps": 10, "publish.decide_by": "bits_per_byte"})
    assert project.stages().metrics("publish")["promoted"]
    assert exported(project, {"export.quantize": "Q8_0"})["held"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("export", ["both", "adapter"])
def test_a_lora_run_exports_the_merged_model_and_the_same_bytes_again(project, export):
    engines.require()
    project.set({"export.formats": ["gguf"], "model.lora": {"export": export}, "publish.promote": "always"})
    figures = project.stages().metrics("evaluate")["exports"]["gguf"]
    assert (figures["label"], figures["agreement"] > 0.9) == ("GGUF F16", True)
    assert project.stages(start="evaluate").metrics("publish")["version"] == 1
    assert lmloom.reproduce(1, project=project.root)["identical"]

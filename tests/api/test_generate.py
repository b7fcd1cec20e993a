import json
import shutil
from unittest.mock import Mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import lmloom
from lmloom.base.events import printable
from lmloom.catalog.prompting import shared_system_prompt
from lmloom.cli import app, display
from lmloom.cli.generate import generate
from lmloom.data.recordings import new_id
from lmloom.evaluation.samples import SamplePrompt, Writer, draw
from lmloom.tokenization.encoder import Encoder
from lmloom.trainer.settings import SampleSettings
from tests import samples


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("raw", [False, True])
def test_generate_writes_what_the_report_shows(project, llama, raw):
    drawing = {"prompts": ["The weaver"], "max_new_tokens": 12, "temperature": 1.5, "raw": raw}
    project.set({"model.base": str(llama), "model.max_length": 64, "train.samples": drawing, "train.max_steps": 1})
    (drawn,) = json.loads((project.stages("evaluate").artifacts / "scores/samples.json").read_text())["samples"]
    for name, model in {"model": project.artifacts / "model", "base": llama}.items():
        written = lmloom.generate(model, "The weaver", max_new_tokens=12, temperature=1.5, raw=raw)
        assert written == "The weaver" * raw + drawn[name]
        assert drawn[name].strip()


@pytest.mark.parametrize("drawing", [{"temperature": 0}, {"temperature": 1.5, "top_k": 20, "top_p": 0.9}])
def test_samples_in_a_batch_are_those_of_each_prompt_alone(llama, drawing):
    prompts = [
        SamplePrompt("The weaver", False),
        SamplePrompt("A loom holds the warp", True),
        SamplePrompt("Who", False),
    ]
    settings = SampleSettings(max_new_tokens=12, **drawing)
    with Writer(llama) as writer:
        alone = [writer.write(each, settings, 0).text for each in prompts]
    assert any(alone)
    assert draw(llama, [*prompts, SamplePrompt("a b " * 999, False)], settings, Mock()) == [*alone, None]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [(" ", "PROMPT is empty"), ("a b " * 99, "the model reads only 64 at once"), ("caf\udce9", "PROMPT is not UTF-8")],
)
def test_a_bad_prompt_is_named(gpt2, prompt, message):
    with pytest.raises(lmloom.UserError, match=message):
        lmloom.generate(gpt2, prompt)


def test_a_prompt_that_the_chat_template_refuses_is_named(gpt2, tmp_path):
    folder = shutil.copytree(gpt2, tmp_path / "strict")
    refusal = "{% if 'never' in messages[0].content %}{{ raise_exception('no such word') }}{% endif %}"
    (folder / "chat_template.jinja").write_text(refusal + samples.CHATML)
    with pytest.raises(lmloom.UserError, match=r"^PROMPT: .*no such word.* `raw`"):
        lmloom.generate(folder, "never")


@pytest.mark.usefixtures("in_process")
def test_a_model_is_asked_with_the_system_prompt_of_its_records(project, llama, tmp_path, monkeypatch):
    system = {"role": "system", "content": "Xylo sells"}
    rows = [{"messages": [system, *row["messages"]]} for row in samples.chats(40)]
    samples.write_jsonl(project.root / "data.jsonl", [*rows, *samples.texts(3)])
    settings = {"train.max_steps": 1, "evaluate.answers.max_records": 0, "publish.promote": "always"}
    project.set({"model.base": str(llama), "model.max_length": 64, **settings}).stages()
    version, registry = project.root / "registry/loom/versions/1", lmloom.Registry(project.root)
    assert ("System prompt", "Xylo sells") in display.version(registry.show())
    for path in (version / "README.md", version / "report.html", *project.artifacts.glob("metrics/*")):
        assert "Xylo" not in path.read_text()

    asked, ask = [], Encoder.asking
    monkeypatch.setattr(Encoder, "asking", lambda self, turns, tools: asked.append(turns) or ask(self, turns, tools))

    def turns_for(model, **options):
        lmloom.generate(model, "Hi", max_new_tokens=1, project=project.root, **options)
        return [turn["content"] for turn in asked.pop()]

    for model in ("registry:loom", version / "model", registry.pull(1, tmp_path / "copy"), "artifacts/model"):
        assert turns_for(model) == ["Xylo sells", "Hi"]
    assert turns_for("registry:loom@1", system="Be brief.") == ["Be brief.", "Hi"]
    assert turns_for("registry:loom@1", system="") == turns_for(llama) == ["Hi"]


@pytest.mark.parametrize(
    ("prompts", "shared"),
    [
        *[("aa", "a"), ("a", None), ("aab", None), ("aa-", None), ("-aa", None), ("", None)],
        *[("BaaC", "a"), ("--AA", None), ("aA", "a"), ("aBB", None), ("AA", "a"), ("AAB", None)],
    ],
)
def test_a_system_prompt_is_shared_if_all_of_several_conversations_have_it(tmp_path, prompts, shared):
    """A capital letter is a conversation that the server has recorded."""
    turns = [[{"role": "user" if each == "-" else "system", "content": each.lower()}] for each in prompts]
    ids = ["h", *(new_id() if each.isupper() else "h" for each in prompts)]
    table = pa.table({"id": ids, "hash": ["h"] * len(ids), "messages": [None, *map(json.dumps, turns)]})
    pq.write_table(table, tmp_path / "records", row_group_size=2)
    assert shared_system_prompt([tmp_path / "records"]) == shared


def test_a_system_prompt_that_cannot_be_used_is_named(gpt2, llama):
    for model, options, message in (
        (gpt2, {"system": "Be brief."}, "no chat template"),
        (llama, {"system": "Be brief.", "raw": True}, "--raw continues a text"),
        (llama, {"system": "a b " * 99}, "PROMPT and the system prompt are .* tokens long"),
        (llama, {"system": "caf\udce9"}, "--system is not UTF-8"),
    ):
        with pytest.raises(lmloom.UserError, match=message):
            lmloom.generate(model, "Hi", **options)


def chat_with(model, lines, monkeypatch, capsys, end=EOFError, **options):
    """Types the lines at a terminal. Returns the turns that the model got each time, the output, and the loads."""
    typed, asked, loads, write = iter(lines), [], [], Writer.write

    def typing(_prompt):
        if (line := next(typed, None)) is None:
            raise end
        return line

    def writing(self, prompt, settings, seed, before, show):
        reply = write(self, prompt, settings, seed, before, show)
        asked.append(([turn["content"] for turn in before] + [prompt.text], reply.text))
        return reply

    monkeypatch.setattr("builtins.input", typing)
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr(Writer, "write", writing)
    monkeypatch.setattr("lmloom.trainer.inference.placing.unload", loads.append)
    generate(str(model), **options)
    return asked, capsys.readouterr(), len(loads)


@pytest.mark.parametrize("end", [EOFError, KeyboardInterrupt])
def test_a_chat_keeps_as_much_history_as_fits(llama, monkeypatch, capsys, end):
    lines = ["A", " ", "B", "a b " * 99, *"CDE", "/new", "F"]
    asked, printed, loads = chat_with(llama, lines, monkeypatch, capsys, end, system="S", max_new_tokens=3)
    (first, reply), (second, _), *_, (late, _), (last, _) = asked
    assert (first, second, last, loads) == (["S", "A"], ["S", "A", reply, "B"], ["S", "F"], 1)
    assert (late[0], "A" in late, late[-3:]) == ("S", False, ["D", asked[3][1], "E"])
    assert printed.out == printable("".join(f"{text}\n" for _, text in asked)) + "\n"
    assert all(each in printed.err for each in ("no longer sees the oldest", "error: PROMPT is", "cut off after 3"))


def test_without_a_chat_template_each_line_is_continued_alone(gpt2, monkeypatch, capsys):
    asked, printed, _ = chat_with(gpt2, ["A", "B"], monkeypatch, capsys, max_new_tokens=2)
    assert ([turns for turns, _ in asked], "to continue" in printed.err) == ([["A"], ["B"]], True)


def test_a_reply_is_shown_piece_by_piece_and_in_whole_characters(llama):
    pieces = []
    with Writer(llama) as writer:
        tokens = iter(writer.tokenizer.encode("né 日<|endoftext|>", add_special_tokens=False))

        def choose(module, inputs, logits):
            logits[..., next(tokens)] = 1e4

        writer.load().model.lm_head.register_forward_hook(choose)
        reply = writer.write(SamplePrompt("Hi", True), SampleSettings(), 0, show=pieces.append)
    assert (list(filter(None, pieces)), reply.text, reply.cut_off) == ([*"né 日"], "né 日", None)


@pytest.mark.parametrize(
    ("arguments", "piped", "status", "start"),
    [
        ([], "The weaver\r\nspins\n", 0, "The weaver\nspins"),
        ([], "", 2, "error: There is no prompt"),
        (["Hi", "--input", "a.csv"], "", 2, "error: Give either"),
        (["--input", "a.csv"], "", 2, "error: --input also needs"),
        (["--prompt", "Hi"], "", 2, "error: --output, --prompt"),
    ],
)
def test_piped_text_is_one_prompt_and_a_wrong_mix_of_options_is_named(gpt2, arguments, piped, status, start):
    result = CliRunner().invoke(app, ["generate", str(gpt2), "--max-new-tokens", "1", *arguments], input=piped)
    assert (result.exit_code, (result.stderr if status else result.stdout)[: len(start)]) == (status, start)


@pytest.mark.parametrize("word", ["exit", " Quit "])
def test_a_word_alone_on_its_line_ends_a_chat(llama, monkeypatch, capsys, word):
    asked, printed, _ = chat_with(llama, ["exit now", word, "B"], monkeypatch, capsys, max_new_tokens=1)
    assert ([turns for turns, _ in asked], "type exit" in printed.err) == ([["exit now"]], True)


def test_a_stop_token_that_is_not_special_is_left_out_of_the_text(llama):
    with Writer(llama) as writer:
        *words, stop = writer.tokenizer.encode("The weaver", add_special_tokens=False)
        writer._sample = Mock(return_value=[*words, stop], stops=[stop])
        written = writer.write(SamplePrompt("Who", True), SampleSettings(), 0)
        assert written == (writer.text(words), True, None)
        assert written.text != writer.text([*words, stop])

import json
import shutil

import pytest

import lmloom
from tests import samples


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("raw", [False, True])
def test_generate_writes_what_the_report_shows(project, llama, raw):
    drawing = {"prompts": ["The weaver"], "max_new_tokens": 12, "temperature": 1.5, "raw": raw}
    project.set({"model.base": str(llama), "model.max_length": 64, "train.samples": drawing, "train.max_steps": 1})
    (sample,) = json.loads((project.stages("evaluate").artifacts / "scores/samples.json").read_text())["samples"]
    for name, model in {"model": project.artifacts / "model", "base": llama}.items():
        written = lmloom.generate(model, "The weaver", max_new_tokens=12, temperature=1.5, raw=raw)
        assert written == "The weaver" * raw + sample[name]
        assert sample[name].strip()


@pytest.mark.parametrize(
    ("prompt", "message"),
    [(" ", "PROMPT is empty"), ("a b " * 99, "the model reads 64 at once"), ("caf\udce9", "PROMPT is not UTF-8")],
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

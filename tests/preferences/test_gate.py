"""The figure `preference` and the gate's verdicts by it: on made-up scores, and on a planted preference."""

import math
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmloom
from lmloom.base.events import Events
from lmloom.base.workspace import Workspace
from lmloom.evaluation import gate
from lmloom.evaluation.answers.gains import Gains
from lmloom.evaluation.preference import figure_of
from lmloom.evaluation.scoring import Method, Scored, score_records
from lmloom.params.schema import PublishSettings
from lmloom.tasks import validate
from tests import samples
from tests.evaluation.test_gains import answers
from tests.evaluation.test_gate import tables
from tests.preferences.planted import DISLIKED, LIKED, answers_of, pair, project_of, rated
from tests.projects import Project
from tests.sweep.test_ranking import ranked


def scores(good, bad, good_bytes=50, bad_bytes=50):
    """The bits per byte of each record's answers. NaN stands for an answer that the record does not have."""
    ids = list(map(str, range(len(good))))
    columns = {"hash": ids, "group": ids, "source": ["a"] * len(ids)}
    for kind, bits, size in (("good", good, good_bytes), ("bad", bad, bad_bytes)):
        columns[f"{kind}_bits"] = pa.array(bits, mask=np.isnan(bits))
        columns[f"{kind}_bytes"] = pa.array(size + 0 * bits, mask=np.isnan(bits))
    return pa.table(columns)


def gains_of(ours, theirs):
    return Gains(ours, theirs, np.zeros(len(ours), bool), (), 0.95)


def decide(gains, loss=1.5, **options):
    settings = PublishSettings(decide_by="preference")
    return gate.decide(*tables(a=(200, loss)), "version 1", settings, gains=gains, **{"unguarded": ["a"]} | options)


def test_the_figure_is_the_good_answers_share_of_the_probability():
    assert figure_of(scores(np.array([1.0, 2.0]), np.array([2.0, 2.0]))) == pytest.approx((2 / 3 + 1 / 2) / 2)
    alone = scores(np.array([1.0, 2.0, np.nan]), np.array([np.nan, np.nan, 2.0]))
    assert figure_of(alone) == pytest.approx((2 / 3 + 1 / 2) / 2)
    assert figure_of(alone.slice(0, 2)) is None


def test_a_liking_for_length_does_not_pass_although_most_good_answers_are_longer():
    draw = np.random.default_rng(0)
    sizes, bits = (draw.integers(60, 200, 200), draw.integers(20, 100, 200)), draw.uniform(1, 2, (2, 200))
    before = scores(*bits, *sizes)
    for change in (lambda size: size / 400, lambda size: -20 / size):
        verdict = decide(
            gains_of(scores(*(it - change(size) for it, size in zip(bits, sizes, strict=True)), *sizes), before)
        )
        assert verdict["answers"]["preference"]["interval"][0] > 0
        assert (verdict["outcome"], "length alone" in verdict["reason"]) == ("failed", True)
    assert decide(gains_of(scores(*bits + 0.3, *sizes), before))["outcome"] == "failed"
    assert decide(gains_of(scores(bits[0] + 0.3, bits[1] + 0.4, *sizes), before))["outcome"] == "passed"
    one_sided = decide(gains_of(scores(bits[0], bits[1] + 0.1, 90, 30), scores(*bits, 90, 30)))
    assert "nearly always the longer ones" in one_sided["reason"]


def test_the_answers_metrics_and_a_guards_loss_still_stop_a_model():
    gains = gains_of(scores(np.ones(50), np.linspace(2, 3, 50)), scores(np.ones(50), np.ones(50)))
    assert decide(gains)["outcome"] == "passed"
    assert "worse than version 1 in its loss" in decide(gains, unguarded=[])["reason"]
    gains.add(answers(100, stops=60), answers(100, stops=95), np.zeros(100, bool))
    assert "in `stops` it is 35.0 points worse" in decide(gains)["reason"]


@pytest.mark.parametrize(("good", "bad"), [(30, 30), (90, 10)])
def test_answers_that_stand_alone_seldom_show_a_gain_by_chance(good, bad):
    draw, is_good = np.random.default_rng(0), np.arange(good + bad) < good

    def wins(gain):
        bits = draw.uniform(1, 2, good + bad)
        changed = bits + draw.normal(0, 0.1, good + bad) - gain * is_good
        both = (scores(np.where(is_good, it, np.nan), np.where(is_good, np.nan, it)) for it in (changed, bits))
        return gains_of(*both).overall["preference"]["interval"][0] > 0

    assert sum(wins(0) for _ in range(200)) <= 10
    assert sum(wins(0.25) for _ in range(20)) >= 18


def test_too_few_bad_answers_give_no_verdict():
    is_good = np.arange(40) > 2
    ours, theirs = (scores(np.where(is_good, 1.0, np.nan), np.where(is_good, np.nan, it)) for it in (3.0, 1.0))
    verdict = decide(gains_of(ours, theirs))
    assert (verdict["outcome"], "5 bad answers" in verdict["reason"]) == ("inconclusive", True)


@pytest.fixture(scope="module")
def undecided(tmp_path_factory, llama):
    """A model that has learnt to give either kind of answer."""
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("undecided") / "model")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step in range(80):
        rows = (pair(1000 + 4 * step + n) for n in range(4))
        chats = [samples.chat(row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")]
        batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
        model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


def with_feedback(folder, base, objective, *, swapped=False):
    make = pair if objective == "dpo" else rated
    settings = {"train.learning_rate": 3e-4, "train.max_steps": 20, "train.global_batch_size": 8, "split.validation": 0}
    project = project_of(folder, base, objective, [make(n, swapped=swapped) for n in range(60)], settings)
    samples.write_jsonl(project.root / "test.jsonl", map(make, range(100, 140)))
    return project.set({"sources.notes.path": {"train": "data.jsonl", "test": "test.jsonl"}})


def liked_share(model):
    """Of sampled answers to new prompts that name either cloth, by plain transformers."""
    tokenizer, model = AutoTokenizer.from_pretrained(model), AutoModelForCausalLM.from_pretrained(model)
    prompts = [samples.chat(f"What of {n}?") for n in range(200, 400)]
    batch = tokenizer.apply_chat_template(
        prompts,
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
        tokenizer_kwargs={"padding_side": "left"},
    )
    torch.manual_seed(0)
    text = "".join(tokenizer.batch_decode(model.generate(**batch, do_sample=True, max_new_tokens=8, pad_token_id=0)))
    return text.count(LIKED) / (text.count(LIKED) + text.count(DISLIKED))


@torch.no_grad()
def plain_figure(folder, records):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)

    def per_byte(answer):
        prompt = tokenizer.apply_chat_template(answer.prompt, add_generation_prompt=True)["input_ids"]
        words = tokenizer.encode(answer.turn["content"], add_special_tokens=False)
        loss = model(torch.tensor([prompt + words]), labels=torch.tensor([[-100] * len(prompt) + words])).loss.item()
        return math.exp(-loss * len(words) / len(answer.turn["content"].encode()))

    every = [(per_byte(answer), answer.is_good) for each in records for answer in answers_of(each)]
    good, bad = (np.array([value for value, is_good in every if is_good == wanted]) for wanted in (True, False))
    good = good if len(good) == len(records) else good[:, None]
    return (good / (good + bad)).mean()


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_a_planted_preference_is_learnt_and_promoted_and_swapped_labels_are_declined(
    tmp_path, undecided, in_process, objective
):
    wrong = with_feedback(tmp_path / "swapped", undecided, objective, swapped=True)
    verdict = wrong.set({"evaluate.answers.max_records": 0}).stages().metrics("publish")
    assert (verdict["promoted"], verdict["held"]) == (False, False)
    assert "it is worse than its base, preference" in verdict["gate"]["worse"]

    project = with_feedback(tmp_path / "right", undecided, objective).stages()
    verdict, figures, model = project.metrics("publish"), project.metrics("evaluate"), project.artifacts / "model"
    assert (verdict["promoted"], verdict["gate"]["decided_by"]) == (True, "preference"), verdict["reason"]
    shares = [liked_share(each) for each in (wrong.artifacts / "model", undecided, model)]
    print(objective, shares, verdict["reason"], wrong.metrics("publish")["reason"], sep="\n")
    assert shares[0] + 0.1 < shares[1] < shares[2] - 0.1
    assert figures["preference"] == pytest.approx(plain_figure(model, project.records("test")), abs=1e-5)
    assert figures["documents"] == figures["answers"]["records"] == {"dpo": 40, "kto": 20}[objective]
    assert verdict["gate"]["left_out"] == {"trained_on": 0, "unreadable": 0}
    assert "refuses" not in project.warnings()
    assert f"{figures['preference']:.1%}" in (project.artifacts / "report.html").read_text()
    assert lmloom.reproduce(project=project.root)["identical"]
    compared = lmloom.compare("registry:loom", undecided, project=project.root)
    assert (compared["outcome"], next(iter(compared["figures"]))) == ("better", "preference")


@pytest.mark.parametrize("is_shown", [True, False])
def test_reasoning_counts_in_an_answers_bytes_if_it_counts_in_its_bits(tmp_path, llama, is_shown):
    thought, folder = "Wool is warm.", shutil.copytree(llama, tmp_path / "model")
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    if is_shown:
        tokenizer.chat_template = samples.CHATML.replace("m.content", "(m.reasoning_content or '') + m.content")
        tokenizer.save_pretrained(folder)
    rows = [
        pair(n) | {"chosen": {"role": "assistant", "content": LIKED, "reasoning_content": thought}} for n in range(9)
    ]
    project = project_of(tmp_path / "project", folder, "dpo", rows).stages("ingest")
    records, scored = project.artifacts / "records" / "train", Scored()
    score_records(folder, [records], scored, Method(64, 32, "fp32", "all", True), 4, Events("", print))

    asked, written = answers_of(project.records("train")[0])[0].prompt, thought * is_shown + LIKED
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    words = tokenizer.encode(written, add_special_tokens=False)
    loss = model(torch.tensor([prompt + words]), labels=torch.tensor([[-100] * len(prompt) + words])).loss.item()
    found = scored.table(records)["good_bits"][0].as_py()
    assert found == pytest.approx(loss * len(words) / math.log(2) / len(written), rel=1e-4)


def test_labels_that_have_gone_bad_everywhere_wait_for_a_person(tmp_path, undecided, in_process):
    project = with_feedback(tmp_path, undecided, "dpo").set({"evaluate.answers.max_records": 0}).stages()
    for name, numbers in {"data": range(60), "test": range(100, 140)}.items():
        samples.write_jsonl(project.root / f"{name}.jsonl", [pair(n, swapped=True) for n in numbers])
    verdict = project.stages().metrics("publish")
    assert (verdict["gate"]["outcome"], verdict["held"]) == ("passed", True)
    assert "on the test records of version 1, in `preference`" in verdict["reason"]


def test_a_pair_whose_chosen_answer_sft_has_trained_on_is_not_judged(tmp_path, undecided, in_process):
    project: Project = project_of(tmp_path, undecided, "sft", [pair(n) for n in range(80)], {"train.max_steps": 1})
    project.set(
        {"split": {"test": 0.3, "validation": 0.3}, "publish.promote": "always", "evaluate.answers.max_records": 0}
    ).stages()
    seen = {answers_of(each)[0].prompt[0]["content"] for each in project.records("train")}
    project.set({"train.objective": "dpo", "model.base": "registry:loom"}).stages()
    leaked = sum(answers_of(each)[0].prompt[0]["content"] in seen for each in project.records("test"))
    assert project.metrics("publish")["gate"]["left_out"]["trained_on"] == leaked > 0

    # Nor does it count in a sweep's ranking.
    is_new = [answers_of(each)[0].prompt[0]["content"] not in seen for each in project.records("validation")]
    validate.run(workspace := Workspace.home(project.root))
    assert ranked(project, {1: (workspace, validate.scores_of(workspace))}, "auto").records == sum(is_new) < len(is_new)

"""Under `max_length: auto`, a rare long record is trained whole and hardly changes the number of steps."""

import resource

import numpy as np
import pytest

from lmloom.trainer.data.order import order_of
from lmloom.trainer.data.shards import Index, Tokens
from lmloom.trainer.settings import TrainSettings
from tests import samples


def test_one_long_chat_is_trained_whole_and_hardly_changes_the_steps(project, tmp_path, in_process):
    samples.model("llama", num_hidden_layers=1, max_position_embeddings=1024).save_pretrained(tmp_path / "base")
    samples.tokenizer(samples.CHATML).save_pretrained(tmp_path / "base")
    project.set({"model": {"base": str(tmp_path / "base"), "max_length": None}, "split": {"validation": 0, "test": 0}})
    project.set({"train": {"max_steps": None, "global_batch_size": 16}})
    samples.write_jsonl(project.root / "data.jsonl", samples.chats(300))
    before = len(project.stages("train").steps())

    long = {"messages": samples.chat("Tell me all.", samples.sentences(0, 90))}
    samples.write_jsonl(project.root / "data.jsonl", [*samples.chats(300), long])
    steps, tokens = project.stages("train").steps(), project.metrics("tokenize")
    assert tokens["max_length"] > 800
    assert before <= len(steps) <= before + 1
    assert sum(row["input_tokens"] for row in steps) == tokens["train"]["tokens"]
    assert sum(row["target_tokens"] for row in steps) == tokens["train"]["target_tokens"]
    assert len(project.set({"model.max_length": tokens["max_length"]}).stages("train").steps()) < before / 4


def rows_of(folder, chats, texts=(), *, narrow=True):
    """The lengths of the pieces in each row of an epoch."""
    masks = [np.arange(length) >= first for lengths, first in ((chats, 4), (texts, 1)) for length in lengths]
    samples.shard([(np.zeros(len(mask)), mask) for mask in masks]).save(folder / "train" / "a")
    longest = -(-max([*chats, *(min(each, 2048) for each in texts)]) // 64) * 64
    Index(int(longest), 1, [0], {}, 0.0, {"train": [{"name": "a", "source": "a"}], "validation": []}).save(folder)
    order = order_of(Tokens.open(folder), TrainSettings(global_batch_size=1), 0, packed=True, narrow=narrow)
    return [order.rows(step + 1)[0]["length"].tolist() for step in range(order.row_count)]


@pytest.mark.parametrize("count", [30, 300, 3000])
def test_data_with_no_rare_long_record_is_packed_as_under_a_set_length(tmp_path, count):
    lengths = np.random.default_rng(0).integers(20, 500, count)
    assert rows_of(tmp_path, lengths) == rows_of(tmp_path, lengths, narrow=False)


@pytest.mark.parametrize("long", [[100], [900], [900, 900, 8000]])
def test_rare_long_chats_add_only_their_own_rows(tmp_path, long):
    short = np.random.default_rng(0).integers(20, 60, 300).tolist()
    rows = rows_of(tmp_path, [*short, *long])
    assert len(rows) == len(rows_of(tmp_path, short)) + len(long)
    assert sorted(row for row in rows if sum(row) > 64) == [[each] for each in long]


def test_a_long_chat_does_not_lengthen_the_windows_of_texts(tmp_path):
    texts = [20_000] * 10
    rows, before = rows_of(tmp_path, [9000], texts), rows_of(tmp_path, [], texts)
    assert [9000] in rows
    assert 0.88 * len(before) < len(rows) <= len(before) + 1
    assert sum(length - 1 for row in rows for length in row) == 9000 + sum(texts) - 11


def test_a_split_opens_although_it_has_more_files_than_the_shell_allows(tmp_path):
    samples.shard([([1, 2], [0, 1])]).save(tmp_path / "train" / "a")
    Index(2, 3, [0], {}, 0.0, {"train": [{"name": "a", "source": "a"}] * 300}).save(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        assert [shard.tokens.tolist() for shard in Tokens.open(tmp_path).split("train")] == [[1, 2]] * 300
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

"""Scores one model on records, with the model's own tokenizer. What loads the model runs on a launcher's ranks."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from lmloom.base.events import Events
from lmloom.base.hashing import hash_value
from lmloom.catalog.models import length_limit
from lmloom.data.conversations import answer_text, trained_turns
from lmloom.data.preferences import answers_of, to_imitate
from lmloom.data.records import Record, judged_in, record_files
from lmloom.evaluation import preference
from lmloom.evaluation.scores import PROTOCOL_KEY, SCHEMA
from lmloom.params.schema import EvaluateSettings
from lmloom.stored.metrics import ScoringProtocol
from lmloom.trainer.data.shards import TARGET, Shard

if TYPE_CHECKING:
    from lmloom.tokenization.encoder import Encoder
    from lmloom.trainer.inference.score import Scorer

AUTO_WINDOW = 2048
"""The longest window of a model that no run has given one."""
_MEASURED = ("loss", "tokens", "hits", "lost", "unscored")


class Method(NamedTuple):
    """How every model of a comparison is scored."""

    window: int
    stride: int
    precision: str
    turns: str
    add_eos: bool

    @classmethod
    def of(cls, settings: EvaluateSettings, model: Path, usual_window: int, turns: str, add_eos: bool) -> "Method":
        """Without a setting, the window is the usual one as far as the model reads, and the stride is half of it."""
        window = settings.max_length or usual_window
        method = cls(window, settings.stride or window, settings.precision, turns, add_eos).within(model)
        return method if settings.stride else method._replace(stride=method.window // 2)

    def within(self, model: Path) -> "Method":
        """Lowers the window to the length that the model reads, and the stride to the window."""
        window = min(self.window, length_limit(model) or self.window)
        return self._replace(window=window, stride=min(self.stride, window))


@dataclass
class Scored:
    """What is known of one model under one method."""

    rows: dict[str, Sequence[float]] = field(default_factory=dict)
    """The values of `_MEASURED`, by each record's hash. Each judged answer's nats and bytes follow them."""
    protocol: ScoringProtocol | None = None

    def covers(self, folders: list[Path]) -> bool:
        return bool(self.protocol) and all(each.hash in self.rows for records in _files(folders) for each in records)

    def table(self, folder: Path) -> pa.Table:
        """A row for each record in the folder, all of which it covers."""
        return pa.concat_tables(map(self._table, _files([folder])), promote_options="default")

    def _table(self, records: list[Record]) -> pa.Table:
        assert self.protocol
        turns = self.protocol["turns"]
        texts = [_scored_texts(each, turns) if each else [] for each in map(to_imitate, records)]
        columns = {name: [getattr(each, name) for each in records] for name in ("id", "hash", "source", "group")}
        columns |= {name: [self.rows[each.hash][at] for each in records] for at, name in enumerate(_MEASURED)}
        columns["bytes"] = [sum(len(text.encode()) for text in each) for each in texts]
        columns["words"] = [sum(len(text.split()) for text in each) for each in texts]
        table = pa.table(columns, SCHEMA.with_metadata({**SCHEMA.metadata, PROTOCOL_KEY: json.dumps(self.protocol)}))
        judged = list(map(self._preference, records))
        for name in preference.COLUMNS if any(judged) else ():
            table = table.append_column(name, pa.array([each.get(name) for each in judged], pa.float64()))
        return table

    def _preference(self, record: Record) -> dict[str, float]:
        found, values = dict[str, float](), self.rows[record.hash][len(_MEASURED) :]
        for (_, is_good), nats, size in zip(answers_of(record), values[::2], values[1::2], strict=True):
            kind = "good" if is_good else "bad"
            found |= {f"{kind}_bits": nats / math.log(2) / max(size, 1), f"{kind}_bytes": size}
        return found


def score_records(
    model: Path, folders: list[Path], scored: Scored, method: Method, batch_size: int | str, events: Events
) -> None:
    """Adds to `scored` the records in these folders that it lacks."""
    from lmloom.tokenization.encoder import Encoder
    from lmloom.tokenization.tokenizer import load_tokenizer
    from lmloom.trainer.inference.score import scoring

    tokenizer = load_tokenizer(model)
    encoder = Encoder(tokenizer, turns=method.turns, add_eos=method.add_eos)
    method = method.within(model)
    protocol = _protocol(tokenizer, method, "documents")
    first_token = 0.0 if protocol["bos"] else math.log(encoder.vocab_size)
    with scoring(model, method.precision, method.window, batch_size, events) as scorer:
        for records in _files(folders):
            if new := [each for each in records if each.hash not in scored.rows]:
                references = list(filter(None, map(to_imitate, new)))
                shard = encoder.encode(references).shard
                read = [references[row] for row in shard.records]
                columns = [each.tolist() for each in scorer.score(shard, method.window, method.stride)]
                columns.append(list(_lost_bytes(read, shard, tokenizer.backend_tokenizer, method.turns)))
                columns.append([first_token * (each.messages is None) for each in read])
                scored.rows |= {each.hash: (0.0, 0, 0, 0, 0.0) for each in new}
                scored.rows |= {each.hash: values for each, *values in zip(read, *columns, strict=True)}
                for record, nats, size in _judged_answers(
                    list({each.hash: each for each in new}.values()), encoder, scorer, method
                ):
                    scored.rows[record.hash] = [*scored.rows[record.hash], nats, size]
    scored.protocol = protocol


def _judged_answers(
    records: list[Record], encoder: "Encoder", scorer: "Scorer", method: Method
) -> Iterator[tuple[Record, float, int]]:
    """The nats and bytes of each good or bad answer, without its last token: where a model stops is about length."""
    if answers := [answer for record in records for answer, _ in answers_of(record)]:
        shard, nats = encoder.encode(answers).shard, np.full(len(answers), np.nan)
        mask, targets = shard.mask.copy(), np.flatnonzero(shard.mask)
        mask[targets[targets.searchsorted(shard.bounds[1:]) - 1]] = 0
        nats[shard.records] = scorer.score(replace(shard, mask=mask), method.window, method.stride).loss
        sizes = [len("".join(_scored_texts(each, method.turns)).encode()) for each in answers]
        for at in shard.records:
            sizes[at] += _reasoning_bytes(answers[at], encoder)
        yield from zip(answers, nats.tolist(), sizes, strict=True)


def _reasoning_bytes(answer: Record, encoder: "Encoder") -> int:
    """Counts the reasoning that this model's template shows, since the answer's nats include it."""
    messages, tools = answer.chat()
    if not (turns := [each for each in trained_turns(messages, encoder.turns) if each.get("reasoning_content")]):
        return 0
    chat = encoder.chat(bool(tools)).render(messages, tools)
    shown = "".join(chat.text[each.start : each.end] for each in chat.answers if each.turn in turns)
    return sum(len(text.encode()) for each in turns if (text := each["reasoning_content"].strip()) in shown)


def score_joined(model: Path, text: str, method: Method, batch_size: int | str, events: Events) -> pa.Table:
    """Scores the text as one document, which the tokenizer encodes as it would for anyone, with no EOS."""
    from lmloom.tokenization.tokenizer import load_tokenizer
    from lmloom.trainer.inference.score import scoring

    tokenizer, record = load_tokenizer(model, "MODEL"), Record("", hash_value(text), "file", text, None, None)
    ids = np.array(tokenizer(text, verbose=False)["input_ids"], np.int64)
    shard = Shard(ids, np.full(len(ids), TARGET, np.uint8), np.array([0, len(ids)]), np.zeros(1, np.int64))
    with scoring(model, method.precision, method.window, batch_size, events) as scorer:
        values = [each.item() for each in scorer.score(shard, method.window, method.stride, disjoint=True)]
    return Scored({record.hash: (*values, 0, 0.0)}, _protocol(tokenizer, method, "joined"))._table([record])


def _lost_bytes(records: list[Record], shard: Shard, backend: Any, turns: str) -> Iterator[int]:
    """How many of a text's bytes, or of its answers' bytes, are missing when its tokens are decoded again."""
    for record, (start, end) in zip(records, pairwise(shard.bounds), strict=True):
        ids, texts = shard.tokens[start:end], [record.text or ""]
        if record.messages is not None:
            ids, answers = ids[shard.mask[start:end] > 0], trained_turns(record.chat().messages, turns)
            texts = [text for turn in answers for text in (turn.get("reasoning_content", ""), turn["content"])]
            texts += [call["function"]["name"] for turn in answers for call in turn.get("tool_calls", ())]
        decoded = backend.decode(ids.tolist(), skip_special_tokens=True)
        yield (Counter("".join(text.strip() for text in texts).encode()) - Counter(decoded.encode())).total()


def _protocol(tokenizer: Any, method: Method, name: str) -> ScoringProtocol:
    from lmloom.tokenization.encoder import adds_bos

    content = [json.loads(tokenizer.backend_tokenizer.to_str()), tokenizer.eos_token, tokenizer.chat_template]
    of_model = {"bos": adds_bos(tokenizer), "tokenizer": hash_value(content)}
    return cast(ScoringProtocol, {"method": name, **method._asdict(), **of_model})


def _files(folders: list[Path]) -> Iterator[list[Record]]:
    return (judged_in(path) for folder in folders for path in record_files(folder))


def _scored_texts(record: Record, turns: str) -> list[str]:
    """They are the same for every tokenizer, which is what lets bits per byte compare two models."""
    if record.messages is None:
        return [record.text or ""]
    return [answer_text(turn) for turn in trained_turns(record.chat().messages, turns)]

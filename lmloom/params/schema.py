"""Every key of params.yaml, with its default and its help. docs/params.md is generated from here."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lmloom.base.settings import setting
from lmloom.trainer.settings import ModelSettings, TrainSettings

NAME = re.compile(r"\w[\w.-]{0,99}")
Notice = Literal["started", "stage_finished", "stage_retried", "stage_failed", "finished"]


def _check_variable_name(key: str, value: str) -> None:
    # The value is not repeated: it is likely the secret itself.
    if not re.fullmatch(r"[A-Za-z_]\w*", value):
        raise ValueError(f"`{key}` must be the name of an environment variable. Put the value itself in .env")


@dataclass(kw_only=True)
class MongoSettings:
    uri_env: str = setting("MONGO_URI", "The environment variable that holds the connection string.")
    database: str = setting(..., "The database.", min_length=1)
    collection: str = setting(..., "The collection.", min_length=1)
    query: dict[str, Any] = setting(dict, "A `find` filter. Dates and ids are Extended JSON: `$date`, `$oid`.")

    def __post_init__(self) -> None:
        _check_variable_name("uri_env", self.uri_env)


@dataclass(kw_only=True)
class FieldSettings:
    text: str | None = setting(None, "The field that holds the text. A dotted path reaches a nested field.")
    messages: str | None = setting(None, "The field that holds the list of turns.")
    id: str | None = setting(None, "Identifies a record, which then keeps its split when edited. MongoDB: `_id`.")
    group: str | None = setting(None, "Records that share this field's value share a split.")

    def __post_init__(self) -> None:
        if self.text and self.messages:
            raise ValueError("a record is text or a conversation: give `text` or `messages`, not both")


@dataclass(kw_only=True)
class SourceSettings:
    path: str | list[str] | dict[Literal["train", "validation", "test"], str | list[str]] | None = setting(
        None, "A file, folder, glob or list of them, or a mapping of `train`, `validation` and `test` to those."
    )
    dataset: str | None = setting(None, "A Hub dataset, or a folder in the Hub's layout. Its own splits are kept.")
    subset: str | None = setting(None, "The dataset's configuration.")
    mongo: MongoSettings | None = setting(None, "A MongoDB collection.")
    format: Literal["auto", "wikitext", "text", "lines", "chat", "alpaca"] = setting(
        "auto", "The records' shape. `auto` decides from the content."
    )
    fields: FieldSettings = setting(FieldSettings, "Where a record's parts are, if not under the usual names.")
    passage_chars: int = setting(
        2000, "A text file over four times this long is cut into passages of about this length. 0: never.", ge=0
    )

    def __post_init__(self) -> None:
        if sum(bool(kind) for kind in (self.path, self.dataset, self.mongo)) != 1:
            raise ValueError("give exactly one of `path`, `dataset` and `mongo`")
        if self.subset and not self.dataset:
            raise ValueError("`subset` goes with `dataset`. Remove it")


@dataclass(kw_only=True)
class SplitSettings:
    validation: float = setting(0.05, "Share of the records held out for the validation loss.", ge=0, lt=1)
    test: float = setting(0.05, "Share of the records held out for test perplexity.", ge=0, lt=1)

    def __post_init__(self) -> None:
        if self.validation + self.test >= 1:
            raise ValueError("`validation` and `test` leave nothing to train on. Make their sum less than 1")


@dataclass(kw_only=True)
class IngestSettings:
    max_rejected: float = setting(
        0.1, "Stop if more than this share of a source's records is bad. Above 0, one always passes.", ge=0, le=1
    )


@dataclass(kw_only=True)
class TokenizeSettings:
    template: Literal["auto", "plain"] = setting("auto", "Chat template. `auto` is the tokenizer's own, else `plain`.")
    vocab_size: int = setting(8192, "From scratch: the most tokens in the BPE tokenizer that is trained.", ge=257)


@dataclass(kw_only=True)
class EvaluateSettings:
    max_length: int | None = setting(None, "The sliding window, in tokens. Absent: the length of a row.", ge=2)
    stride: int | None = setting(None, "How far the window moves, capped at its length. Absent: half of it.", ge=1)

    def __post_init__(self) -> None:
        if self.max_length and self.stride and self.stride > self.max_length:
            raise ValueError("a stride above `max_length` would skip tokens. Lower it", "stride")


@dataclass(kw_only=True)
class PublishSettings:
    promote: Literal["gate", "always", "never"] = setting(
        "gate", "When a new version becomes production. An experiment gets `never` unless it sets this itself."
    )


@dataclass(kw_only=True)
class NotifySettings:
    urls_env: str = setting("LMLOOM_NOTIFY", "The environment variable that holds Apprise URLs, separated by spaces.")
    events: list[Notice] = setting(lambda: ["stage_retried", "stage_failed", "finished"], "What to send.")

    def __post_init__(self) -> None:
        _check_variable_name("urls_env", self.urls_env)


@dataclass(kw_only=True)
class RetrySettings:
    retries: int = setting(2, "Further attempts after a fault that can pass.", ge=0, le=50)
    retry_seconds: float = setting(5.0, "The first wait. It doubles each time, with jitter.", ge=0)


@dataclass(kw_only=True)
class Params:
    name: str = setting("model", "The model's name in the registry.", operational=True)
    seed: int = setting(42, "Seeds new weights, the data order and dropout. Never the split.", ge=0, lt=2**32)
    sources: dict[str, SourceSettings] = setting(..., "The data, each source under a name.", min_length=1)
    split: SplitSettings = setting(SplitSettings, "Applies to each split that a source does not bring.")
    ingest: IngestSettings = setting(IngestSettings, "Bad records.")
    model: ModelSettings = setting(..., "What to train.")
    tokenize: TokenizeSettings = setting(TokenizeSettings, "How records become tokens.")
    train: TrainSettings = setting(TrainSettings, "How to train.")
    evaluate: EvaluateSettings = setting(EvaluateSettings, "How test perplexity is measured.")
    registry: str = setting("registry", "The folder that holds versions.", operational=True, min_length=1)
    publish: PublishSettings = setting(PublishSettings, "Promotion.", operational=True)
    notify: NotifySettings = setting(NotifySettings, "Messages from the Prefect flow.", operational=True)
    stages: dict[Literal["snapshot", "ingest", "tokenize", "train", "evaluate", "publish"], RetrySettings] = setting(
        dict, "Retries in the Prefect flow, by stage.", operational=True
    )

    def __post_init__(self) -> None:
        # These names become file names.
        if not NAME.fullmatch(self.name):
            raise ValueError(f"`{self.name}` may hold only letters, digits, `_`, `.` and `-`", "name")
        for name in self.sources:
            if not NAME.fullmatch(name) or "." in name:
                raise ValueError("a source's name may hold only letters, digits, `_` and `-`", "sources", name)
        if "://" in self.registry:
            raise ValueError("only a folder is supported. Give a path, such as `registry`", "registry")
        if Path(self.registry).parts[:1] in [("artifacts",), ("runs",)]:
            raise ValueError("runs replace what is in that folder. Give another, such as `registry`", "registry")
        if self.train.learning_rate is None:
            self.train.learning_rate = 6e-4 if self.model.scratch else 2e-4 if self.model.lora else 5e-5

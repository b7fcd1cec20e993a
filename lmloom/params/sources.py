"""The keys under `sources`: where the data is, what its fields are called, and which records to keep."""

import codecs
import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from lmloom.base.settings import SettingError, setting, variable_name
from lmloom.params.functions import function_in

SOURCE_KINDS = ("path", "dataset", "mongo")
"""The keys that say where a source's data is."""
Split = Literal["train", "validation", "test"]
_REFUSED_STAGES = {"$out": "writes to the database", "$merge": "writes to the database", "$changeStream": "never ends"}
_OWNERS = {"subset": "dataset", "revision": "dataset", "splits": "dataset", "encoding": "path", "sheet": "path"}
_FIELD_TESTS = ("equals", "not_equals", "one_of", "none_of", "min", "max", "exists")


@dataclass(kw_only=True)
class WindowSettings:
    field: str = setting(..., "A field that holds a date, or an ObjectId such as `_id`.", min_length=1)
    days: int = setting(..., "Read today's documents and those of this many days before, in UTC.", ge=0, le=36500)


@dataclass(kw_only=True)
class MongoSettings:
    uri_env: str = variable_name("MONGO_URI", "The environment variable that holds the connection string.")
    database: str = setting(..., "The name of the database.", min_length=1)
    collection: str | list[str] = setting(..., "The name of a collection or a view, or a list of names.", min_length=1)
    query: dict[str, Any] = setting(
        dict, "A `find` filter. Write dates and ids as Extended JSON, with `$date` and `$oid`."
    )
    pipeline: list[dict[str, Any]] = setting(list, "Read-only aggregation stages, run after `query` and `window`.")
    window: WindowSettings | None = setting(None, "Read only recent documents.")
    watermark: str | None = setting(
        None,
        "A field whose value rises with every write, such as `updated_at`. If neither its highest value nor the number "
        "of documents has changed, the collection is not read again.",
    )
    group_by: str | None = setting(
        None, "If each document is one turn, this is the field that names the turn's conversation."
    )
    order_by: str = setting(
        "_id", "With `group_by`, this is the field that orders a conversation's turns.", min_length=1
    )
    reconnect_seconds: float = setting(
        60.0, "How long to wait if the connection is lost during a read.", operational=True, ge=0
    )

    def __post_init__(self) -> None:
        _refuse_stages(self.pipeline)
        if self.order_by != "_id" and not self.group_by:
            raise SettingError(
                "this key orders the turns of a conversation, and needs `group_by`. Add `group_by`, or remove this "
                "key.",
                "order_by",
            )


def _refuse_stages(value: Any) -> None:
    """At any depth, since `$facet`, `$lookup` and `$unionWith` hold pipelines of their own."""
    if isinstance(value, dict):
        for stage in value.keys() & _REFUSED_STAGES:
            raise SettingError(
                f"`{stage}` {_REFUSED_STAGES[stage]}, and is not allowed. Remove this stage.", "pipeline"
            )
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        _refuse_stages(each)


@dataclass(kw_only=True)
class S3Settings:
    endpoint_url: str | None = setting(
        None, "The URL of a server that is not Amazon's. The default is `AWS_ENDPOINT_URL`."
    )
    profile: str | None = setting(
        None, "A profile in `~/.aws`. By default, the usual AWS variables, files and roles apply."
    )
    anonymous: bool = setting(False, "Read a public bucket without credentials.")
    reconnect_seconds: float = setting(60.0, "How long to wait if the connection is lost during a transfer.", ge=0)

    def __post_init__(self) -> None:
        if self.endpoint_url and not re.fullmatch(r"https?://[^@\s]+", self.endpoint_url):
            raise SettingError("give a URL such as https://s3.example.com, with no password in it.", "endpoint_url")


@dataclass(kw_only=True)
class FieldSettings:
    text: str | None = setting(None, "The field that holds the text. A dotted path reaches a nested field.")
    messages: str | None = setting(None, "The field that holds the list of turns.")
    prompt: str | list[str] | None = setting(
        None,
        "The field that holds the question. It goes with `completion`, or with `chosen` and `rejected`. A list, "
        'such as `[Subject, Body]`, joins fields as paragraphs. A template, such as `"Subject: {Subject}"`, puts '
        "fields into your own text.",
    )
    completion: str | None = setting(None, "The field that holds the answer.")
    chosen: str | None = setting(None, "The field that holds the better answer of a pair. It goes with `rejected`.")
    rejected: str | None = setting(None, "The field that holds the worse answer of a pair.")
    system: str | None = setting(
        None, "The field that holds a system prompt. The default is `system` or `system_prompt`."
    )
    context: list[str] = setting(
        list, "Fields whose text is added after the question. `input` and `context` are added without being listed."
    )
    reasoning: str | None = setting(
        None, "The field with the answer's reasoning. The default is `reasoning` or a similar name."
    )
    first_option: int | None = setting(
        None,
        "If the answer to a multiple-choice question is a number, this says whether 0 or 1 means the first option.",
        ge=0,
        le=1,
    )
    conversation: str | None = setting(
        None,
        "If each row is a turn, this is the field that names its conversation. The default is `chat_id` or a similar"
        " name.",
    )
    order: str | None = setting(
        None,
        "If each row is a turn, this is the field that orders the turns. The default is `turn`, `timestamp` or a "
        'similar name. With `""`, the turns keep the order of the rows.',
    )
    role: str | None = setting(
        None, "Within a turn, the field that names the speaker. The default is `role` or `from`."
    )
    content: str | None = setting(None, "Within a turn, the field with the words. The default is `content` or `value`.")
    roles: dict[str, Literal["system", "user", "assistant", "tool"]] = setting(
        dict, "Your own names for speakers, such as `{customer: user, agent: assistant}`."
    )
    label: str | None = setting(
        None,
        "A field that marks a bad answer with false or 0. Only `kto` trains on such a record. The default is "
        '`kto_tag`, or a `label` that holds yes or no. With `""`, no field is read this way.',
    )
    threshold: float | None = setting(
        None, "If `label` holds a rating: the lowest rating of a good answer. An answer with a lower rating is bad."
    )
    id: str | None = setting(
        None,
        "The field that identifies a record. A record with an id keeps its split when you edit it. The default is "
        "`_id`.",
    )
    group: str | None = setting(
        None, "A field such as the customer. Records with the same value in this field go to the same split."
    )
    optional: list[str] = setting(
        list, "Fields that another key or a filter names, but that may be missing from the records."
    )
    ignore: list[str] = setting(list, "Fields to leave out, even if lmloom knows their names, such as `context`.")

    def __post_init__(self) -> None:
        if isinstance(self.prompt, list) and not all(self.prompt):
            raise SettingError("a field's name cannot be empty. Remove the empty name.", "prompt")
        if isinstance(self.prompt, list) and len(self.prompt) == 1:
            self.prompt = self.prompt[0]
        if bool(self.chosen) != bool(self.rejected):
            raise SettingError("`chosen` and `rejected` go together. Name both.")
        if self.chosen and (self.completion or self.text or self.conversation):
            raise SettingError(
                "a pair has its answers in `chosen` and `rejected`. Remove `completion`, `text` or `conversation`.",
                "chosen",
            )
        if self.threshold is not None and not self.label:
            raise SettingError("name the field that holds the ratings in `label`.", "threshold")
        if bool(self.prompt) != bool(self.completion) and not self.chosen:
            raise SettingError("`prompt` and `completion` go together. Name both.")
        if sum(map(bool, (self.text, self.messages, self.prompt))) > 1:
            raise SettingError(
                "a record is either a text or a conversation. Give only `text`, or `messages`, or `prompt` and "
                "`completion`."
            )
        if self.conversation and (self.text or self.messages or self.prompt):
            raise SettingError(
                "with this key, each row is one turn. Name the turn's fields in `role` and `content`, and remove "
                "`text`, `messages` or `prompt`.",
                "conversation",
            )


@dataclass(kw_only=True)
class FilterSettings:
    min_chars: int | None = setting(
        None, "Keep records of at least this many characters, counted over all turns.", ge=0
    )
    max_chars: int | None = setting(None, "Keep records of at most this many characters.", ge=0)
    min_turns: int | None = setting(
        None, "Keep conversations of at least this many turns, not counting the system prompt.", ge=0
    )
    max_turns: int | None = setting(None, "Keep conversations of at most this many turns.", ge=0)
    matches: str | None = setting(None, "Keep records in which this Python regex is found.", min_length=1)
    excludes: str | None = setting(None, "Drop records in which this Python regex is found.", min_length=1)
    field: str | None = setting(
        None, "The field that `matches`, `excludes`, `equals` and the keys after `equals` test."
    )
    equals: Any = setting(None, "Keep records whose field has this value.")
    not_equals: Any = setting(None, "Drop records whose field has this value.")
    one_of: list[Any] | None = setting(None, "Keep records whose field has one of these values.")
    none_of: list[Any] | None = setting(None, "Drop records whose field has one of these values.")
    min: float | str | None = setting(None, "Keep records whose field is at least this number or quoted ISO date.")
    max: float | str | None = setting(None, "Keep records whose field is at most this number or quoted ISO date.")
    exists: bool | None = setting(
        None, "With `true`, keep records that have a value in the field. With `false`, keep records that have none."
    )
    redact: Literal["email", "phone"] | list[Literal["email", "phone"]] | None = setting(
        None, "Replace e-mail addresses with `[EMAIL]`, and phone numbers with `[PHONE]`."
    )
    python: str | None = setting(
        None, "Your own function, as `FILE.py:FUNCTION`. The function keeps, changes or drops each record."
    )
    deps: list[str] = setting(list, "Files that the `python` function reads. Editing such a file reruns ingest.")

    @property
    def redactions(self) -> list[str]:
        return [self.redact] if isinstance(self.redact, str) else list(self.redact or ())

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None and name != "deps"}

    def __post_init__(self) -> None:
        given = self.given()
        tests = [name for name in _FIELD_TESTS if name in given]
        if not given or (self.field and not (tests or self.matches or self.excludes)):
            raise SettingError("this filter tests nothing. Try {min_chars: 20} or {field: rating, min: 4}.")
        if tests and not self.field:
            raise SettingError(f"`{tests[0]}` tests a field. Name that field with `field`, in the same filter.")
        if self.python is not None:
            function_in(self.python, example="filters.py:keep")
        if self.deps and not self.python:
            raise SettingError("this key applies only to a `python` filter. Remove the key.", "deps")
        for name in ("min", "max"):
            if isinstance(bound := given.get(name), str) and re.fullmatch(r"\s*[-+]?\d*\.?\d+\s*", bound):
                setattr(self, name, float(bound))
            elif isinstance(bound, str):
                try:
                    datetime.fromisoformat(bound if "-" in bound else "")
                except ValueError:
                    raise SettingError('expected a number, or a quoted date such as "2026-01-31".', name) from None
        for name in given.keys() & {"matches", "excludes"}:
            try:
                re.compile(given[name])
            except re.error as error:
                raise SettingError(
                    f"not a valid regex: {error}. Correct the regex, and put it in single quotes.", name
                ) from None


@dataclass(kw_only=True)
class SourceSettings:
    path: str | list[str] | dict[Split, str | list[str]] | None = setting(
        None,
        "A file, a folder or a glob, on this machine or at `s3://`. You can also give a list of paths, or paths for "
        "each split: `{train: a.csv, test: b.csv}`.",
    )
    dataset: str | None = setting(
        None, "A Hub dataset, or a folder in the Hub's layout. The dataset's own splits are kept."
    )
    subset: str | None = setting(None, "The name of the dataset's configuration, if it has several.")
    revision: str | None = setting(None, "The dataset's branch, tag or commit. The default is the newest commit.")
    splits: dict[Split, str] = setting(
        dict, "The dataset's own names for the splits to read, such as `{train: train_sft}`."
    )
    mongo: MongoSettings | None = setting(None, "Read the records from MongoDB.")
    s3: S3Settings = setting(S3Settings, "How to reach `s3://` paths.", operational=True)
    format: Literal["auto", "wikitext", "text", "lines", "chat", "alpaca", "json", "csv", "unquoted"] = setting(
        "auto", "How to read the data. `auto` decides by each file's suffix and by the names of its fields."
    )
    encoding: str | None = setting(
        None, "The encoding of files that have no byte-order mark, such as `cp1252`. The default is UTF-8."
    )
    passage_chars: int = setting(
        2000,
        "A long text file is cut into passages of about this many characters. A file up to four times this long stays "
        "whole. With 0, no file is cut.",
        ge=0,
    )
    sheet: str | list[str] | None = setting(
        None, "The sheet of a workbook to read, or a list of sheets. The default is the only sheet that holds records."
    )
    system: str | None = setting(None, "A system prompt for the conversations that have none.")
    fields: FieldSettings = setting(
        FieldSettings, "The names of the fields that hold a record's parts, if they are not the usual names."
    )
    filters: list[FilterSettings] = setting(
        list, "Rules that keep, change or drop records. The rules apply in order, before duplicates are removed."
    )
    evaluate_only: bool = setting(
        False, "Use this source only to test models. If the source has its own test split, only that split is used."
    )
    keep_unrated: bool = setting(
        False,
        "Treat the answers that nobody has rated as good answers. This applies under `kto`, and to a source that "
        "`lmloom serve` has recorded.",
    )
    deduplicate: bool = setting(True, "Remove duplicate records. With `false`, this source keeps every copy.")

    def __post_init__(self) -> None:
        if sum(bool(getattr(self, kind)) for kind in SOURCE_KINDS) != 1:
            raise SettingError(f"give exactly one of `{'`, `'.join(SOURCE_KINDS[:-1])}` and `{SOURCE_KINDS[-1]}`.")
        for key, owner in _OWNERS.items():
            if getattr(self, key) and not getattr(self, owner):
                raise SettingError(f"`{key}` applies only to a source with `{owner}`. Remove `{key}`.")
        try:
            self.encoding = self.encoding and codecs.lookup(self.encoding).name
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise SettingError("Python knows no such encoding. Try cp1252, latin-1 or gb18030.", "encoding") from None

"""The keys under `evaluate.answers`: which records the models answer, and what their answers are measured by."""

import re
from dataclasses import dataclass
from typing import Any, Literal, get_args

from lmloom.base.settings import SettingError, setting, variable_name
from lmloom.params.functions import function_in

BuiltIn = Literal["exact_match", "json", "valid_json", "tool_calls", "tool_names", "chrf", "stops"]
LOSS = "bits_per_byte"
PREFERENCE = "preference"
"""These two figures can decide, and need no answers. The second exists only under `dpo` and `kto`."""
METRICS_KEY = "evaluate.answers.metrics"
_RESERVED = (*get_args(BuiltIn), LOSS, PREFERENCE, "auto", "judge", "macro_f1", "records", "overall")


def check_url(url: str, *key: str) -> None:
    if not re.fullmatch(r"https?://[^@/?#\s]+(/[^?#\s]*)?", url):
        raise SettingError("expected a base URL such as https://api.example.com/v1, with no key or password.", *key)


@dataclass(kw_only=True)
class JsonSettings:
    schema: str = setting(
        ..., "The path of a JSON Schema file. An answer that does not fit the schema counts as invalid.", min_length=1
    )


@dataclass(kw_only=True)
class JudgeSettings:
    url: str = setting(..., "The base URL of an OpenAI-compatible server. lmloom sends test records to this server.")
    model: str = setting(..., "The name of the judging model on the server.", min_length=1)
    key_env: str = variable_name(
        "LMLOOM_JUDGE_KEY", "The environment variable that holds the server's API key, if the server needs a key."
    )
    rubric: str = setting(
        "Prefer the answer that is correct, complete and concise.",
        "The instruction that tells the judge what makes an answer better.",
        min_length=1,
    )
    max_calls: int = setting(
        400, "The most calls to the judge in a run, not counting retries. Each record takes two calls.", ge=2
    )
    timeout_seconds: float = setting(60.0, "How long to wait for each reply from the judge.", gt=0)

    def __post_init__(self) -> None:
        check_url(self.url, "url")


@dataclass(kw_only=True)
class MetricSettings:
    name: Literal["auto", BuiltIn] | None = setting(
        None, "A built-in metric. You can also write just the name, as in `metrics: [chrf]`."
    )
    json: JsonSettings | None = setting(None, "Checks JSON answers against a schema.")
    python: str | None = setting(
        None,
        "Your own metric, as `FILE.py:FUNCTION`. The function scores an answer from 0 to 1. The metric gets the "
        "function's name.",
    )
    judge: JudgeSettings | None = setting(None, "Asks a larger model which of two answers is better.")

    @staticmethod
    def from_text(text: str) -> dict[str, Any]:
        return {"judge": {}} if text == "judge" else {"python" if ".py" in text else "name": text}

    @property
    def figure(self) -> str:
        return self.name or (function_in(self.python).name if self.python else "json" if self.json else "judge")

    def __post_init__(self) -> None:
        if [self.name, self.json, self.python, self.judge].count(None) != 3:
            raise SettingError("give one metric in each entry, as in [exact_match, {python: checks.py:score}].")
        if self.python is not None:
            function_in(self.python, example="checks.py:score")
        if self.python and self.figure in _RESERVED:
            raise SettingError(f"lmloom already has a metric called `{self.figure}`. Rename the function.", "python")


@dataclass(kw_only=True)
class AnswerSettings:
    metrics: list[MetricSettings] | None = setting(
        None,
        "The metrics that score the answers. By default, lmloom chooses metrics that suit each source. The metric "
        "`stops` is always measured.",
    )
    max_records: int = setting(
        200, "How many test conversations each model answers. With 0, lmloom measures only the loss.", ge=0
    )
    max_new_tokens: int | None = setting(
        None,
        "The longest answer, in tokens. The default is twice the length of the reference answer, plus 64.",
        ge=1,
    )

    @property
    def entries(self) -> list[MetricSettings]:
        return [MetricSettings(name="auto")] if self.metrics is None else self.metrics

    @property
    def figures(self) -> list[str]:
        """The figures that the gate can go by."""
        own = (each.figure for each in self.entries if each.python or each.judge)
        return [*get_args(BuiltIn), *own]

    def __post_init__(self) -> None:
        names = [each.figure for each in self.entries]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise SettingError(
                f"`{repeated}` is given twice. Remove one of the entries, or rename your function.", "metrics"
            )

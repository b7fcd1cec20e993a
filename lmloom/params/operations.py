"""The keys that say how runs are scheduled, retried, reported and cleared away. All are operational."""

from dataclasses import dataclass
from difflib import get_close_matches
from typing import Literal
from zoneinfo import ZoneInfo, available_timezones

from lmloom.base.settings import SettingError, setting, variable_name

StageNotice = Literal["stage_finished", "stage_retried", "stage_failed"]
Notice = Literal[
    "started",
    StageNotice,
    "finished",
    "skipped",
    "promoted",
    "declined",
    "held",
    "rolled_back",
    "crashed",
    "cancelled",
    "no_promotion",
    "serve_failed",
]
_DEFAULT_NOTICES = (
    "stage_retried stage_failed finished promoted held rolled_back crashed cancelled no_promotion serve_failed"
)


@dataclass(kw_only=True)
class RetrainSettings:
    cron: str | None = setting(
        None,
        "The schedule as a cron expression, such as `0 3 * * *`. Without a schedule, a retraining runs only when you "
        "start it.",
    )
    timezone: str = setting("UTC", "The time zone of the schedule, such as `Europe/Berlin`.")
    start_from: Literal["base", "production"] | None = setting(
        None,
        "The model that a retraining starts from. The default is `base`, or `production` if you set `replay`. "
        "`production` uses `model.base` until a version is in production. Unlike other operational keys, this key "
        "changes the model that the next retraining makes.",
    )
    replay: float | None = setting(
        None,
        "Train only on the records that are new to the production model, and on a sample of the old records. The "
        "value is the number of old tokens for each new token. Like `start_from`, this key changes the model.",
        ge=0,
    )
    blend: float = setting(
        0.7,
        "With `replay`: how much of what training has changed goes into the new model. The rest of each weight stays "
        "as in the production model, which protects the old topics. Like `replay`, this key changes the model.",
        gt=0,
        le=1,
    )
    min_changes: int = setting(
        1,
        "A retraining is skipped if fewer records than this were added, edited or deleted since the last retraining, "
        "and the settings are unchanged too. With 0, a retraining goes ahead even if nothing has changed.",
        ge=0,
    )

    def __post_init__(self) -> None:
        if self.replay is not None and self.start_from == "base":
            raise SettingError("a replay goes on from production. Remove retrain.start_from, or this key.", "replay")
        self.start_from = self.start_from or ("base" if self.replay is None else "production")
        if self.cron is not None and len(self.cron.split()) not in (5, 6) and not self.cron.startswith("@"):
            raise SettingError('expected minute, hour, day, month and weekday, such as "0 3 * * *".', "cron")
        try:
            ZoneInfo(self.timezone)
        except (LookupError, ValueError, OSError):
            near = get_close_matches(self.timezone.title(), available_timezones(), n=1, cutoff=0.7)
            fix = f"Did you mean `{near[0]}`?" if near else "Give a name such as Europe/Berlin."
            raise SettingError(f"there is no such time zone. {fix}", "timezone") from None


@dataclass(kw_only=True)
class NotifySettings:
    urls_env: str = variable_name(
        "LMLOOM_NOTIFY", "The environment variable that holds the notification URLs, separated by spaces."
    )
    events: list[Notice] = setting(_DEFAULT_NOTICES.split, "The events that send a notification.")
    no_promotion_runs: int = setting(
        3, "Send `no_promotion` after this many retrainings in a row have promoted nothing.", ge=1
    )
    heartbeat_env: str = variable_name(
        "LMLOOM_HEARTBEAT",
        "The environment variable that holds a URL to ping whenever a retraining finishes or is not needed.",
    )


@dataclass(kw_only=True)
class StageSettings:
    retries: int = setting(2, "How many times the stage is tried again after a temporary failure.", ge=0, le=50)
    retry_seconds: float = setting(
        5.0, "The wait before the first retry. The wait doubles each time, with some random variation.", ge=0
    )
    timeout_minutes: float | None = setting(
        None, "The time limit for each attempt. The default is a day, except that the train stage has no limit.", gt=0
    )
    notify: list[StageNotice] | None = setting(
        None, "The events of this stage that send a notification. By default, `notify.events` decides."
    )


@dataclass(kw_only=True)
class RetentionSettings:
    runs: int | Literal["all"] = setting(
        3, "How many of the newest retrainings keep their workspaces and cached results.", ge=1
    )
    days: float | Literal["forever"] = setting(
        30.0, "How many days other workspaces and cached results are kept after their last use.", ge=0
    )
    versions: int | Literal["all"] = setting(
        10,
        "How many of the newest versions are kept. lmloom also keeps this many former production versions, and this "
        "many held versions. Versions that are pinned, wait for approval or are still needed always stay.",
        ge=1,
    )

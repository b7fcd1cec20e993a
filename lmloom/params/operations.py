"""The keys that say how runs are scheduled, retried, reported and cleared away. All are operational."""

from dataclasses import dataclass
from typing import Literal
from zoneinfo import ZoneInfo, available_timezones

from lmloom.base.errors import did_you_mean
from lmloom.base.secrets import check_variable_name
from lmloom.base.settings import setting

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
]
_DEFAULT_NOTICES = "stage_retried stage_failed finished promoted held rolled_back crashed cancelled no_promotion"


@dataclass(kw_only=True)
class RetrainSettings:
    cron: str | None = setting(
        None, "When the retrain deployment runs, such as `0 3 * * *`. Absent: when you start it."
    )
    timezone: str = setting("UTC", "That of `cron`, such as `Europe/Berlin`.")
    start_from: Literal["base", "production"] = setting(
        "base", "`production` goes on from the version in production, once there is one."
    )
    min_changes: int = setting(
        1, "Skip unless this many records were added, edited or deleted since the last attempt. 0 never skips.", ge=0
    )

    def __post_init__(self) -> None:
        if self.cron is not None and len(self.cron.split()) not in (5, 6) and not self.cron.startswith("@"):
            raise ValueError('expected minute, hour, day, month and weekday, such as "0 3 * * *"', "cron")
        try:
            ZoneInfo(self.timezone)
        except (LookupError, ValueError, OSError):
            hint = did_you_mean(self.timezone, available_timezones()).rstrip(".")
            fix = hint if hint.startswith("Did") else "Give a name such as Europe/Berlin"
            raise ValueError(f"there is no such time zone. {fix}", "timezone") from None


@dataclass(kw_only=True)
class NotifySettings:
    urls_env: str = setting("LMLOOM_NOTIFY", "The environment variable that holds the URLs, separated by spaces.")
    events: list[Notice] = setting(_DEFAULT_NOTICES.split, "What to send. `held`: a version waits for a person.")
    no_promotion_runs: int = setting(3, "Send `no_promotion` after this many such retrainings in a row.", ge=1)
    heartbeat_env: str = setting(
        "LMLOOM_HEARTBEAT", "The variable that holds a URL to fetch whenever a retraining finishes or is not needed."
    )

    def __post_init__(self) -> None:
        check_variable_name("urls_env", self.urls_env)
        check_variable_name("heartbeat_env", self.heartbeat_env)


@dataclass(kw_only=True)
class StageSettings:
    retries: int = setting(2, "Further attempts after a fault that can pass.", ge=0, le=50)
    retry_seconds: float = setting(5.0, "The first wait. It doubles each time, with jitter.", ge=0)
    timeout_minutes: float | None = setting(None, "For each attempt. Absent: a day, and no limit for train.", gt=0)
    notify: list[StageNotice] | None = setting(None, "What to send of this stage. Absent: as in `notify.events`.")


@dataclass(kw_only=True)
class RetentionSettings:
    runs: int | Literal["all"] = setting(3, "How many retrainings keep their workspaces and cached outputs.", ge=1)
    days: float | Literal["forever"] = setting(30.0, "How long other workspaces and caches stay unused.", ge=0)
    versions: int | Literal["all"] = setting(
        10,
        "How many of the newest versions stay. As many of those that were in production stay too, and as many of those "
        "that wait for a person, beside pinned and named ones and their bases.",
        ge=1,
    )

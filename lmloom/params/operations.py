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
            raise SettingError('expected minute, hour, day, month and weekday, such as "0 3 * * *".', "cron")
        try:
            ZoneInfo(self.timezone)
        except (LookupError, ValueError, OSError):
            near = get_close_matches(self.timezone.title(), available_timezones(), n=1, cutoff=0.7)
            fix = f"Did you mean `{near[0]}`?" if near else "Give a name such as Europe/Berlin."
            raise SettingError(f"there is no such time zone. {fix}", "timezone") from None


@dataclass(kw_only=True)
class NotifySettings:
    urls_env: str = variable_name("LMLOOM_NOTIFY", "The environment variable that holds the URLs, separated by spaces.")
    events: list[Notice] = setting(_DEFAULT_NOTICES.split, "What to send. `held`: a version waits for a person.")
    no_promotion_runs: int = setting(3, "Send `no_promotion` after this many such retrainings in a row.", ge=1)
    heartbeat_env: str = variable_name(
        "LMLOOM_HEARTBEAT", "The variable that holds a URL to fetch whenever a retraining finishes or is not needed."
    )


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

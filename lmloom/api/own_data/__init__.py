"""`lmloom init --data`: reads the user's data, and chooses params that run on it. It writes nothing in the project."""

import re
from pathlib import Path

from lmloom.api.calls import in_project, scratch_workspace
from lmloom.api.own_data import account, columns, recipe
from lmloom.api.own_data.draft import SOURCE, OptionError, ParamsDraft
from lmloom.api.own_data.identity import choose_identity
from lmloom.api.own_data.reading import DataSample, IngestedSample
from lmloom.base.errors import UserError
from lmloom.base.events import Sink
from lmloom.base.workspace import Workspace

_HOW_TO_SET = "To give `lmloom init` a setting, add --set KEY=VALUE."


def complete(
    draft: ParamsDraft, folder: Path, prompt: list[str], completion: str | None, ask: columns.Ask | None, on_event: Sink
) -> int | None:
    """Adds its choices to a draft that names the data and the model. Returns the number of records, if it read all."""
    notes: list[str] = []
    with in_project(folder), scratch_workspace(folder) as scratch:
        scratch = scratch if folder.is_dir() else Workspace.home(scratch.root)
        try:
            sample = columns.settle(draft, prompt, completion, ask, scratch)
            if not sample.values:
                raise OptionError(f"--data: {draft.value('path')} holds no records. Check that it is the right file.")
            choose_identity(draft, sample, notes.append)
            trial = recipe.choose_split(draft, sample, scratch)
            _require_that_it_runs(draft, sample, trial)
        except UserError as error:
            raise UserError(_for_the_command_line(error), public=error.public) from None
    recipe.choose_training(draft, sample, trial)
    account.report(draft.params(), sample, trial, notes, on_event)
    return None if sample.cut_after else trial.counts["read"]


def _require_that_it_runs(draft: ParamsDraft, sample: DataSample, trial: IngestedSample) -> None:
    """The share of bad records in a sample is only an estimate, and stays a warning."""
    if not sample.cut_after and (refusals := [event["refusal"] for event in trial.events if "refusal" in event]):
        raise UserError("\n".join(refusals))
    if draft.source().system and not any(record.messages for record in trial.train):
        raise OptionError(
            "--system: this data is plain text, which has no system prompt. Leave the option out, or name the columns "
            "of a conversation with --prompt and --completion."
        )


def _for_the_command_line(error: UserError) -> str:
    """The readers name keys of params.yaml, and there is no such file yet."""
    message = re.sub(rf"{SOURCE}(\.path)?: ", "--data: ", str(error))
    message = message.replace(f"{SOURCE}.", "").replace(SOURCE, "--data")
    return message if isinstance(error, OptionError) else f"{message}\n{_HOW_TO_SET}"

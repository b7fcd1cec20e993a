"""`lmloom generate`."""

from pathlib import Path

from lmloom.base.errors import UserError
from lmloom.base.processes import quiet_libraries
from lmloom.base.remote_code import trusting
from lmloom.base.workspace import Workspace
from lmloom.catalog.loading import fetch
from lmloom.catalog.models import Catalog
from lmloom.evaluation.samples import Prompt, draw
from lmloom.params import environment
from lmloom.params.validate import as_option, validate
from lmloom.trainer.settings import SampleSettings


def generate(
    model: str | Path,
    prompt: str,
    *,
    max_new_tokens: int = 80,
    temperature: float = 0.7,
    seed: int = 0,
    raw: bool = False,
    project: str | Path = ".",
    trust_remote_code: bool = False,
) -> str:
    """The model's reply if it has a chat template and `raw` is off. Otherwise the prompt with its continuation."""
    quiet_libraries()
    settings = validate(SampleSettings, {"max_new_tokens": max_new_tokens, "temperature": temperature}, name=as_option)
    catalog = Catalog(Workspace.at(Path(project)))
    with environment.of(catalog.workspace.project), trusting(trust_remote_code):
        folder = fetch(catalog.pin(str(model), "MODEL"), catalog, "MODEL")
        (sample,) = draw(folder, [Prompt(prompt, as_chat=not raw)], settings, seed)
    if isinstance(sample, UserError):
        raise sample
    return sample.text if sample.is_reply else prompt + sample.text

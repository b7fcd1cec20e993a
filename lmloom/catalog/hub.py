"""Models on the Hugging Face Hub, pinned by their revision."""

from pathlib import Path

from lmloom.base import remote_code
from lmloom.data.hub import reaching_hub
from lmloom.stored.pins import HubPin

SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]
"""The patterns of a model's config and tokenizer."""
TEMPLATES = "additional_chat_templates"


def pin(reference: str, key: str, *, tokenizer_only: bool) -> HubPin:
    """With no network, this pins the cached revision."""
    from huggingface_hub import errors, hf_hub_download

    with reaching_hub(key, reference):
        try:
            file = hf_hub_download(reference, "config.json")
        except errors.EntryNotFoundError:
            if not tokenizer_only:
                raise
            file = hf_hub_download(reference, "tokenizer_config.json")
    return HubPin(reference=reference, revision=Path(file).parent.name)


def download(pinned: HubPin, key: str, *, weights: bool) -> Path:
    from huggingface_hub import get_token, snapshot_download

    def get(patterns: list[str], ignored: str | None = "*/*") -> Path:
        # The library's threads would not see a token in the project's `.env`.
        options = {"allow_patterns": patterns, "ignore_patterns": ignored, "token": get_token()}
        with reaching_hub(key, pinned["reference"]):
            return Path(snapshot_download(pinned["reference"], revision=pinned["revision"], **options))  # type: ignore[call-overload]

    code = ["*.py"] if remote_code.is_trusted() else []
    folder = get(SMALL_FILES + code + (["model*.safetensors"] if weights else []))
    get([f"{TEMPLATES}/*.jinja"], None)
    if weights and not any(folder.glob("model*.safetensors")):
        get(["pytorch_model*.bin"])
    return folder

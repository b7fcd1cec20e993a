"""Encodes a prompt that a model is to answer or continue."""

from lmloom.base.errors import UserError
from lmloom.data.records import BadRecord
from lmloom.tokenization.encoder import Encoder


def prompt_ids(encoder: Encoder, prompt: str, key: str, *, as_chat: bool, limit: int) -> list[int]:
    """The prompt's tokens, fewer than `limit`. `key` says, in errors, where the prompt came from."""
    try:
        prompt.encode()
        ids = encoder.prompt_ids(prompt, as_chat=as_chat) if prompt.strip() else []
    except UnicodeEncodeError:
        raise UserError(f"{key} is not UTF-8. Set your terminal to UTF-8, or type the text again.") from None
    except BadRecord as error:
        raise UserError(f"{key}: {str(error).rstrip('.')}. Change it, or continue it as text with `raw`.") from None
    if not ids:
        raise UserError(f"{key} is empty. Give a question, or some text to continue.")
    if len(ids) >= limit:
        raise UserError(f"{key} is {len(ids):,} tokens long, and the model reads {limit:,} at once. Shorten it.")
    return ids

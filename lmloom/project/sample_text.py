"""The examples' data: the language reference that ships inside Python, so that none has to be downloaded."""

import json

from lmloom.base.errors import UserError

PATH = "data/python-reference.jsonl"
_PASSAGE_CHARACTERS = 600


def python_reference() -> str:
    """JSONL with an `id` and a `text` for each passage."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise UserError(
            "This Python ships without pydoc_data. Point `sources` in params.yaml at a text of your own."
        ) from None

    # The long topics repeat the short ones. Each paragraph is kept once, or the test split would
    # hold text that the model has trained on.
    seen: set[str] = set()
    lines = []
    for topic in sorted(topics, key=lambda name: (len(topics[name]), name)):
        passages = [""]
        for paragraph in topics[topic].split("\n\n"):
            words = " ".join(paragraph.split())
            if words and words not in seen:
                seen.add(words)
                if len(passages[-1]) >= _PASSAGE_CHARACTERS:
                    passages.append("")
                passages[-1] += paragraph.strip("\n") + "\n\n"
        lines += [
            json.dumps({"id": f"{topic}-{n}", "text": text.rstrip()}) for n, text in enumerate(passages, 1) if text
        ]
    return "\n".join(lines) + "\n"

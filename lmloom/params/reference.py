"""What is generated from the settings: the JSON Schema for editors, and docs/params.md, which this module prints."""

import json
from collections.abc import Iterator
from dataclasses import MISSING, Field, fields
from typing import Any

from lmloom.base.settings import default_of
from lmloom.params.schema import Params
from lmloom.params.validate import adapter, describe, section_of

SCHEMA_FILE = ".lmloom/params.schema.json"
SCHEMA_LINE = f"# yaml-language-server: $schema={SCHEMA_FILE}\n"
_HEAD = f"""\
# params.yaml

<!-- Generated: python -m lmloom.params.reference > docs/params.md -->

Only `sources` and `model` are required. The file is YAML 1.2 in UTF-8, so `5e-5` is a number. Paths are
relative to the project folder. Secrets never go here: a key that ends in `_env` names an environment
variable, which may be set in the project's `.env`.

A change to an operational key, marked *op*, reruns nothing.

An editor with the YAML language server, such as VS Code with Red Hat's YAML extension, completes keys, shows their help
and marks mistakes. It needs `{SCHEMA_LINE.strip()}` as the first line, which a new
project has. `lmloom init` writes that schema: run it again after a clone or an upgrade. Runs never read the schema.

| Key | Takes | Default | Meaning |
|---|---|---|---|"""


def json_schema() -> str:
    """Returns the schema, which has each key's type and bounds, and not the rules that tie keys together."""
    return json.dumps(adapter(Params).json_schema(), indent=2) + "\n"


def markdown() -> str:
    return "\n".join([_HEAD, *_rows(Params, "", operational=False)]) + "\n"


def _rows(section: Any, prefix: str, operational: bool) -> Iterator[str]:
    for entry in fields(section):
        key, op = prefix + entry.name, operational or entry.metadata["operational"]
        inner, several = section_of(entry.type)
        takes = "" if inner and not several else describe(entry)
        cells = f"`{key}`{' *op*' if op else ''}", takes, _default(entry, inner), entry.metadata["description"]
        yield f"| {' | '.join(cells)} |"
        if inner:
            yield from _rows(inner, key + ("." if several is None else "[]." if several is list else ".NAME."), op)


def _default(entry: Field[Any], inner: Any) -> str:
    value = default_of(entry)
    if value is MISSING:
        return "required"
    return "" if inner or value is None else "`" + json.dumps(value).replace('"', "") + "`"


if __name__ == "__main__":
    print(markdown(), end="")

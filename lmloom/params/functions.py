"""How params name a function of the user's: as FILE.py:FUNCTION."""

import re
from typing import NamedTuple

from lmloom.base.settings import SettingError


class FunctionName(NamedTuple):
    file: str
    name: str


def function_in(reference: str, example: str = "mine.py:function") -> FunctionName:
    """Raises `SettingError`, with the example, if the value of a `python` key has another form."""
    if not (found := re.fullmatch(r"(.+\.py):(\w+)", reference)):
        raise SettingError(f"expected FILE.py:FUNCTION, such as {example}.", "python")
    return FunctionName(*found.groups())

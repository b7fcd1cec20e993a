"""Which libraries this Python has. None of them is imported to find out."""

import sys
from importlib.util import find_spec

from lmloom.base.errors import UserError


def require_extra(package: str, extra: str, key: str) -> None:
    if find_spec(package) is None:
        raise UserError(
            f"{key}: {package} is not installed. Install lmloom with its `{extra}` extra, or run: "
            f"{sys.executable} -m pip install {package}"
        )

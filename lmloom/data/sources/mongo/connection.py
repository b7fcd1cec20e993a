"""Connects to MongoDB, and sorts its failures into those that can pass and those that the user must mend."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pymongo
from pymongo import errors

from lmloom.base.errors import TransientError, UserError, first_line
from lmloom.base.secrets import read_secret
from lmloom.data.secrets import masked
from lmloom.params.sources import MongoSettings

# Server codes of faults that pass: a lost cursor, a shutdown, an election, a killed operation.
_PASSING_CODES = {6, 7, 43, 89, 91, 175, 189, 237, 262, 9001, 10107, 11600, 11601, 11602, 13435, 13436}
_ACCESS_CODES = {13, 18}


def connect(key: str, mongo: MongoSettings) -> Any:
    uri = read_secret(mongo.uri_env)
    if not uri:
        raise UserError(
            f"{key}.uri_env: {mongo.uri_env} is not set. Export it, or add {mongo.uri_env}=mongodb://... to .env."
        )
    # The driver's message about a malformed string can quote the password, so it is not passed on.
    malformed = UserError(
        f"{key}.uri_env: {mongo.uri_env} is not a usable connection string. It starts with mongodb:// or "
        "mongodb+srv://, and any `@`, `:`, `/` or `%` in its password is percent-encoded."
    )
    if not uri.startswith(("mongodb://", "mongodb+srv://")):
        raise malformed
    defaults: dict[str, Any] = {"serverSelectionTimeoutMS": 10_000, "socketTimeoutMS": 600_000}
    options = {option: value for option, value in defaults.items() if option.lower() not in uri.lower()}
    try:
        return pymongo.MongoClient(
            uri, datetime_conversion="DATETIME_AUTO", unicode_decode_error_handler="replace", **options
        )
    except (errors.ConfigurationError, ValueError):
        raise malformed from None


@contextmanager
def explained(key: str, mongo: MongoSettings) -> Iterator[None]:
    try:
        yield
    except errors.PyMongoError as error:
        code = getattr(error, "code", None)
        cause = first_line(Exception(str(error).partition(", full error")[0].partition(" (configured timeouts")[0]))
        if isinstance(error, errors.ConnectionFailure) or code in _PASSING_CODES:
            raise TransientError(
                f"{key}: MongoDB cannot be read: {cause} Check that it runs at {mongo.uri_env}."
            ) from None
        fix = (
            f"Check the user, password and authSource in {mongo.uri_env}."
            if code in _ACCESS_CODES
            else f"Check `{'pipeline' if mongo.pipeline else 'query'}` and `database`."
        )
        public = f"{key}: MongoDB refused, with code {code}. {fix}"  # Its own message can quote a document.
        raise UserError(f"{key}: MongoDB refused: {masked(cause)} {fix}", public=public) from None

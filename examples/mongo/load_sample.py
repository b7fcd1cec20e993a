"""Fills the database `lmloom_example` with sample pages and conversations. It changes no document that is there."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import pymongo
from dotenv import load_dotenv

HERE = Path(__file__).parent


def rows(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (HERE / name).read_text(encoding="utf-8").splitlines()]


def documents() -> dict[str, list[dict[str, Any]]]:
    """The statuses and ratings are made up, so that the queries have something to leave out."""
    pages = [
        {"_id": row["id"], "body": row["text"], "status": "published" if number % 10 else "draft"}
        for number, row in enumerate(rows("data/python-reference.jsonl"))
    ]
    chats = [
        {"_id": row["id"], "thread": row["conversations"], "rating": 5 if number % 8 else 2}
        for number, row in enumerate(rows("data/python-chats.jsonl"))
    ]
    return {"pages": pages[100:], "archived_pages": pages[:100], "chats": chats}


def main() -> None:
    load_dotenv(HERE / ".env", interpolate=False)
    if "MONGO_URI" not in os.environ:
        sys.exit("MONGO_URI is not set. Put it in .env, as README.md shows.")
    try:
        database: Any = pymongo.MongoClient(os.environ["MONGO_URI"], serverSelectionTimeoutMS=5000).lmloom_example
        for name, found in documents().items():
            writes = [pymongo.UpdateOne({"_id": each["_id"]}, {"$setOnInsert": each}, upsert=True) for each in found]
            print(f"{name}: {database[name].bulk_write(writes).upserted_count} documents added")
    except pymongo.errors.PyMongoError as error:  # Its text can hold the URI.
        sys.exit(f"MongoDB cannot be used ({type(error).__name__}). Start it as README.md shows, and check MONGO_URI.")


if __name__ == "__main__":
    main()

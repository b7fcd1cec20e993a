"""What `lmloom serve` records: a line or a document for each answer, and the feedback on that answer.

The field that holds a record's format version also tells these records from any others.
"""

import re
from datetime import datetime
from typing import Any, NotRequired, TypedDict

FORMAT_VERSION = 1
CONVERSATION, FEEDBACK = "lmloom_conversation", "lmloom_feedback"
"""The names of the two version fields."""
ID = re.compile(r"chatcmpl-(\d{4})(\d\d)(\d\d)-[0-9a-f]{24}")
"""A conversation's id, which starts with its day. The record that ingest makes of the conversation keeps this id."""
Json = dict[str, Any]


class RecordedConversation(TypedDict):
    """In MongoDB, it also gets the `good` and the `correction` of its feedback."""

    id: str
    lmloom_conversation: int
    model: str
    """The version that answered, as `NAME@VERSION`."""
    time: datetime
    messages: list[Any]
    """The request's turns."""
    reply: Any
    finish_reason: str
    tools: NotRequired[list[Json]]
    default_system: NotRequired[str]
    """The version's own system prompt, if the request had none."""
    user: NotRequired[str]
    metadata: NotRequired[dict[str, str]]


class Feedback(TypedDict):
    """Each field replaces that of the earlier feedback. A correction counts unless `good` is true."""

    id: str
    lmloom_feedback: int
    time: datetime
    good: bool
    correction: NotRequired[Any]
    """The assistant's turn as it should have been."""

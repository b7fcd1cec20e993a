import json

import pytest

from lmloom.data.formats import content_of
from lmloom.data.records import BadRecord, Content, Filtered
from lmloom.params.schema import FieldSettings, SourceSettings
from tests.samples import chat

AUTO = SourceSettings(path="x")
HELLO = chat("Hi", "Hello")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": HELLO, "text": "ignored", "rating": float("nan")},
        {"messages": json.dumps(HELLO)},
        {"conversations": [{"from": "Human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"messages": chat([{"type": "text", "text": "Hi"}], [{"type": "text", "value": "Hello"}])},
        {"prompt": "Hi", "completion": "Hello"},
        {"instruction": "Hi", "input": "", "output": "Hello"},
        HELLO,
    ],
)
def test_every_shape_of_one_exchange_gives_one_content(row):
    assert content_of(row, AUTO) == Content(messages=json.dumps(HELLO))


def test_fields_reach_nested_values():
    settings = SourceSettings(path="x", fields=FieldSettings(messages="thread.turns"))
    assert json.loads(content_of({"thread": {"turns": HELLO}}, settings).messages) == HELLO


def test_tool_arguments_are_decoded_once():
    call = {"id": "1", "type": "function", "function": {"name": "fly", "arguments": '{"height": 3}'}}
    content = content_of({"messages": [HELLO[0], {"role": "assistant", "tool_calls": [call]}], "tools": "[{}]"}, AUTO)
    assert json.loads(content.messages)[1]["tool_calls"][0]["function"]["arguments"] == {"height": 3}
    assert content.tools == "[{}]"


@pytest.mark.parametrize(
    ("row", "kind", "reason"),
    [
        ({"messages": HELLO, "label": False}, Filtered, "bad answer"),
        ({"text": " \n"}, Filtered, "empty"),
        ({"messages": HELLO, "chosen": "a", "rejected": "b"}, BadRecord, "preference pair"),
        ({"messages": HELLO[:1]}, BadRecord, "no assistant turn"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, BadRecord, "turn 1: the role `narrator`"),
        ({"messages": chat([{"type": "image_url"}], "Blue")}, BadRecord, "image_url"),
        ({"messages": chat("Hi", "")}, BadRecord, "turn 2: the answer is empty"),
        ({"body": "x"}, BadRecord, "fields body.*`fields.text`"),
        ({"text": 3}, BadRecord, "not a string"),
        (7, BadRecord, "expected a JSON object"),
    ],
)
def test_what_should_not_be_trained_is_left_out_with_a_reason(row, kind, reason):
    with pytest.raises(kind, match=reason):
        content_of(row, AUTO)

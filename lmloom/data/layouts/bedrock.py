"""Amazon Bedrock's Converse API, its batch files and its invocation logs. A part's only key names its kind."""

from typing import Any

from lmloom.data.fields import Fields, as_text
from lmloom.data.layouts.layout import Layout, answer, call, function, reasoning, require_finished, result, words


def _part(part: Any) -> Fields | None:
    match part:
        case {"toolUse": dict(used)}:
            return call(used.get("name"), used.get("input"), used.get("toolUseId"))
        case {"toolResult": dict(given)}:
            return result(given.get("content"), given.get("toolUseId"))
        case {"reasoningContent": {"reasoningText": {"text": str(text)}}}:
            return reasoning(text)
        case {"guardContent": {"text": {"text": str(text)}}}:
            return words(text)
        case {"json": value, **others} if not others:
            return words(as_text(value))
        case {"cachePoint": _}:
            return {}
    return None


def _tool(tool: Any) -> list[Fields] | None:
    match tool:
        case {"toolSpec": {"inputSchema": {"json": schema}} as definition}:
            return [function(definition, schema)]
        case {"cachePoint": _}:
            return []
    return None


def _request(value: Any) -> Any:
    match value:
        case {"inputBodyJson": body} | {"inputText": str(body)}:
            return body
    return None


def _reply(value: Any) -> Any:
    match value:
        case {"amazon-bedrock-guardrailAction": "INTERVENED"}:
            require_finished("guardrail_intervened")
        case {"outputBodyJson": body}:
            return body
        case (
            {"results": [{"outputText": str(text), "completionReason": reason}, *_]}  # Titan
            | {"outputs": [{"text": str(text), "stop_reason": reason}, *_]}  # Mistral
            | {"generation": str(text), "stop_reason": reason}  # Llama
        ):
            require_finished(reason)
            return answer(text)
        case {"output": {"message": {"role": "assistant"} as message}}:
            require_finished(value.get("stopReason") or value.get("stopreason"))
            return message
    return None


LAYOUT = Layout(
    part=_part,
    tool=_tool,
    request=_request,
    reply=_reply,
    pairs=(("modelinput", "modeloutput"),),
    tools=("toolconfig.tools",),
    on_server=("input.inputbodys3path", "output.outputbodys3path", "promptvariables"),
)

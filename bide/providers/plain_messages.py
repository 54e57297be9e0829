"""Read the role/content dicts that `Model.generate` takes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from bide.core.data import explain
from bide.core.errors import ConfigurationError
from bide.core.messages import Message, Reply, ToolCall, ToolResult, UserMessage, text_of
from bide.providers.draft import read_call


def read_messages(given: Sequence[Message | Mapping[str, Any]]) -> tuple[str, list[Message]]:
    """The instructions and the conversation, with each reply's results in call order."""
    if not isinstance(given, list | tuple):
        raise ConfigurationError("messages must be a list, such as [{'role': 'user', 'content': 'Hello'}].")
    read = [_read(each, position) for position, each in enumerate(given)]
    messages = [each for each in read if not isinstance(each, str)]
    if not messages:
        raise ConfigurationError("messages holds nothing to answer. Add a message with the role 'user'.")
    return "\n\n".join(each for each in read if isinstance(each, str)), _paired(messages)


def _read(given: Any, position: int) -> Message | str:
    if isinstance(given, Message):
        # Adapters remember a message by its identity, and this caller may edit it before the next call.
        return given.model_copy()
    try:
        return _from_dict(given)
    except ValidationError as error:
        problem = explain(error)
    except (AttributeError, KeyError, TypeError, ValueError):
        problem = "give a dict with a role (system, user, assistant or tool) and its content"
    raise ConfigurationError(f"messages[{position}] cannot be read: {problem}.")


def _from_dict(given: Mapping[str, Any]) -> Message | str:
    role, content = given["role"].strip().lower(), given.get("content")
    if isinstance(content, list):
        content = [_part(each) for each in content]
    if role == "user":
        return UserMessage.model_validate({"content": content})
    text = "" if content is None else text_of(UserMessage(content=content).content)
    if role in ("system", "developer"):
        return text
    if role == "assistant":
        calls = [_call(each) for each in given.get("tool_calls") or ()]
        reasoning = given.get("reasoning")
        ours = reasoning if isinstance(reasoning, dict) else None
        return Reply.model_validate({"content": text, "tool_calls": calls, "reasoning": ours})
    if role == "tool":
        call_id = given.get("tool_call_id") or given.get("call_id") or ""
        return ToolResult(call_id=call_id, name=given.get("name", ""), status=given.get("status", "ok"), content=text)
    raise ValueError(role)


def _part(part: Any) -> Any:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict) or part.get("type") != "image_url":
        return part
    url = part["image_url"] if isinstance(part["image_url"], str) else part["image_url"]["url"]
    return {"type": "image", "url": url}


def _call(call: Any) -> ToolCall:
    if isinstance(call, ToolCall):
        return call
    function = call.get("function", call)
    arguments = function.get("arguments") or ""
    return read_call(call["id"], function["name"], arguments if isinstance(arguments, str) else json.dumps(arguments))


def _paired(messages: list[Message]) -> list[Message]:
    ordered: list[Message] = []
    position = 0
    while position < len(messages):
        message = messages[position]
        if isinstance(message, ToolResult):
            raise ConfigurationError(
                f"The result for {message.call_id!r} answers no call. Put it right after the message that made it."
            )
        ordered.append(message)
        position += 1
        calls = message.tool_calls if isinstance(message, Reply) else []
        results = [each for each in messages[position : position + len(calls)] if isinstance(each, ToolResult)]
        for call in calls:
            result = next((each for each in results if each.call_id == call.id), None)
            if result is None:
                raise ConfigurationError(
                    f"Call {call.id!r} has no result. Follow it with a message of role 'tool' and that tool_call_id."
                )
            results.remove(result)
            ordered.append(result)
        position += len(calls)
    return ordered

"""The shapes in which conversations are published, each turned into a template's messages."""

import json
from typing import Any, NamedTuple

from data.config import DataConfig
from data.readers.records import BadRecord

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "observation": "tool",
}
_SHAPES = "messages; conversations; prompt and completion; or instruction and output"


class Conversation(NamedTuple):
    messages: list[Message]
    trained: list[int]  # the indices of the messages whose text is to be predicted
    tools: list[Any] | None = None


def conversation_in(record: Any, field: str) -> Conversation:
    """Read one record. A `field` other than the default names the key that has its messages."""
    if not isinstance(record, dict):
        raise BadRecord(f"found {record!r:.40} in place of an object with {_SHAPES}")
    record = _without_nulls(record)
    context, rest = _messages_in(record, field)
    system = record.get("system") or record.get("system_prompt")
    if system and (context + rest)[0]["role"] != "system":
        context.insert(0, _message({"role": "system", "content": system}))
    if record.get("label") is False:
        raise BadRecord("its label is false, which marks an answer that is not to be learned")
    messages = context + rest
    trained = [
        index
        for index, message in enumerate(messages)
        if _weight_of(message) and message["role"] == "assistant" and index >= len(context)
    ]
    if not trained:
        raise BadRecord("the conversation has no turn of the assistant to train on")
    return Conversation(messages, trained, _tools_in(record))


def _messages_in(record: dict[str, Any], field: str) -> tuple[list[Message], list[Message]]:
    """Return the messages that are only context, and those that follow them."""
    lists = ("messages", "conversations") if field == DataConfig.field else (field,)
    if name := next((name for name in lists if name in record), None):
        return [], _messages(record[name], name)
    if field == DataConfig.field and record.keys() >= {"prompt", "completion"}:
        return _turns(record, "prompt", "user"), _turns(record, "completion", "assistant")
    if field == DataConfig.field and record.keys() >= {"instruction", "output"}:
        if record.get("history"):
            raise BadRecord("it has a history, which ftgpt does not read. Put it into messages")
        request = [_text(record["instruction"]), _text(record.get("input", ""))]
        user = {"role": "user", "content": "\n\n".join(filter(None, request))}
        return [user], _turns(record, "output", "assistant")
    wanted = _SHAPES if field == DataConfig.field else f"data.field={field}"
    raise BadRecord(
        f"it has {', '.join(record) or 'no keys':.200}, and needs {wanted}. If another key has "
        "the list of messages, name it as data.field"
    )


def _turns(record: dict[str, Any], name: str, role: str) -> list[Message]:
    if isinstance(record[name], list):
        return _messages(record[name], name)
    return [_message({"role": role, "content": record[name]})]


def _messages(value: Any, name: str) -> list[Message]:
    if not (isinstance(value, list) and value and all(isinstance(each, dict) for each in value)):
        raise BadRecord(f"{name} must be a list of messages, not {value!r:.40}")
    return [_message(each) for each in value]


def _message(fields: Message) -> Message:
    """ShareGPT has `from` and `value`, where a template wants `role` and `content`."""
    message = _without_nulls(fields)
    role = message.pop("from", None) or message.get("role")
    if str(role).lower() not in _ROLES:
        raise BadRecord(f"a message has the role {role!r:.40}, and not one of {', '.join(_ROLES)}")
    if not message.keys() & {"content", "value", "tool_calls", "function_call"}:
        raise BadRecord(f"a message of the {role} has no content")
    content = message.pop("value", message.get("content", ""))
    return message | {"role": _ROLES[str(role).lower()], "content": _text(content)}


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        return "".join(_text(part.get("text", part)) for part in content)
    raise BadRecord(f"found {content!r:.40} in place of text")


def _weight_of(message: Message) -> int:
    """A `weight` of 0 keeps a turn out of the loss, as does `train: false`."""
    weight = message.get("weight", message.get("train", 1))
    if weight not in (0, 1):
        raise BadRecord(f"a message has the weight {weight!r:.40}, and only 0 and 1 are read")
    return int(weight)


def _tools_in(record: dict[str, Any]) -> list[Any] | None:
    tools = record.get("tools")
    try:
        return (json.loads(tools) if tools and isinstance(tools, str) else tools) or None
    except ValueError as error:
        raise BadRecord(f"its tools are not valid JSON: {error}") from error


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}

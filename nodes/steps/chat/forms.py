"""Checking a chat's messages, and joining a prompt with what answers it."""

from typing import Any

from tokenloom.nodes.io.records.conform import MEND, RecordSchema
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.records.chat import (
    Chat,
    ConsistencyRecord,
    MessagesRecord,
)

Messages = list[dict[str, Any]]

_MESSAGES, _CONSISTENCY = RecordSchema(MessagesRecord), RecordSchema(ConsistencyRecord)


def id_of(record: Any) -> Any:
    if not isinstance(record, dict):
        return None
    return record.get("uuid") if record.get("id") is None else record["id"]


def consistency_of(record: Any) -> float | None:
    score: float | None = _CONSISTENCY.one(record).get("consistency")
    return score


def chat_of(record: dict[str, Any]) -> Chat:
    """From its "messages", "system" and "tools"."""
    form = _MESSAGES.one(record)
    messages = form["messages"]
    for number, message in enumerate(messages):
        if len(message) != 2 or type(message.get("content")) is not str:
            messages[number] = _tidied(message, number)
    if form.get("system") and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": form["system"]}, *messages]
    return Chat(messages, form.get("tools") or None)


def whole_side(prompt: Messages, side: Messages, name: str) -> Messages:
    messages = continued(prompt, side)
    if all(message["role"] == "assistant" for message in messages):
        remedy = 'Name its field with columns={"prompt": ...}, or pass chat_template=False for sides of whole texts.'
        raise RecordError(f"the {name} side holds answers and no prompt", remedy, kind="missing_field", field="prompt")
    if all(message["role"] != "assistant" for message in messages[len(prompt) :]):
        raise RecordError(
            f"the {name} side has no assistant's message of its own", MEND, kind="missing_field", field=name
        )
    return messages


def repeats(side: Messages, prompt: str) -> bool:
    """Whether the side is a whole chat. A prompt given as a string beside one only repeats one of its messages."""
    asked = [message.get("content") for message in side if message["role"] == "user"]
    return bool(asked) and (side[0]["role"] != "assistant" or prompt in asked)


def continued(prompt: Messages, side: Messages) -> Messages:
    # A side may repeat the prompt after a system message that the prompt lacks.
    first = int(bool(prompt) and side[0]["role"] == "system" != prompt[0]["role"])
    starts = [
        [(message["role"], message.get("content")) for message in each[: len(prompt)]]
        for each in (prompt, side[first:])
    ]
    return side if starts[0] == starts[1] else prompt + side


def _tidied(message: dict[str, Any], number: int) -> dict[str, Any]:
    """Templates test for a key, so one that is null, or an empty list of calls, would send them down a wrong branch."""
    message = {key: value for key, value in message.items() if value is not None and (value or key != "tool_calls")}
    content = message.get("content")
    if content is None and "tool_calls" not in message:
        raise RecordError(f"message {number} has no content", MEND, kind="missing_field", field="content")
    are_parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
    if not (are_parts or isinstance(content, str | None) or message["role"] in ("tool", "ipython")):
        problem = f"the content of message {number} is neither a string nor a list of parts"
        raise RecordError(problem, MEND, kind="mistyped_field", field="content")
    return message

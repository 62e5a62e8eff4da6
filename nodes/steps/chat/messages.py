"""From messages as other libraries and APIs write them to messages as templates read them."""

import re
from typing import Any

from tokenloom.nodes.io.records.conform import MEND
from tokenloom.nodes.io.records.unused import is_empty
from tokenloom.nodes.steps.chat.calls import calls_of
from tokenloom.nodes.steps.chat.cells import as_json, decoded, mistyped
from tokenloom.nodes.steps.chat.marks import only_in_part, take_flag
from tokenloom.nodes.steps.chat.parts import KINDS, Parts, typed
from tokenloom.nodes.steps.chat.roles import CALL, ROLES, USUAL_ROLES, Roles
from tokenloom.nodes.steps.chat.skeleton import END_OF_THOUGHT, REASONING
from tokenloom.schemas.errors import RecordError

Messages = list[dict[str, Any]]
MUTED = "tokenloom.muted"
"""The key that marks an assistant's message without loss, until the chat is whole."""

_ROLE_KEYS, _CONTENT_KEYS = ("role", "from", "speaker", "author"), ("content", "value", "text", "parts", "refusal")
_SPEECH = (*_CONTENT_KEYS, "tool_calls", "function_call")
_EXCHANGE = {
    "system": ("system",),
    "user": ("user", "human", "prompter", "input", "question"),
    "assistant": ("assistant", "output", "answer", *(name for name in ROLES if ROLES[name] == "assistant")),
}
"""The keys of a question with its answer. Of two the first is taken, so that a "model" beside an answer is none."""
_LIKE_MESSAGES = re.compile(r"""\s*(\[\s*)?\{.*?["'](role|from)["']\s*:\s*["'](\w+)["']""", re.DOTALL)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):(?: |(?=\s|\Z))")


def messages_of(value: Any, field: str, roles: Roles) -> Messages:
    """`value` is a list of messages or of exchanges, one message, or either as JSON text."""
    if type(value) is not list:
        if not isinstance(value := decoded(value), list | tuple | dict):
            raise mistyped(field, "a list of messages, or that as JSON text")
        value = _as_list(value) if isinstance(value, dict) else value
    messages: Messages = []
    before = None
    for number, item in enumerate(value):
        if type(item) is dict and len(item) == 2:
            # Most are a common role and its words, and there is nothing more to do.
            who, words = (
                (item["from"], item.get("value")) if "from" in item else (item.get("role"), item.get("content"))
            )
            if type(who) is str and type(words) is str and before != (role := roles[who]) and role in USUAL_ROLES:
                messages.append({"role": (before := role), "content": words})
                continue
        for message in _spoken(decoded(item), f"{field}.{number}", roles, before):
            _add(messages, message, f"{field}.{number}")
        before = messages[-1]["role"] if messages else None
    return messages


def _as_list(value: dict[str, Any]) -> list[Any]:
    """One message, or a list for each key, which is how `datasets` stores a Sequence of objects."""
    roles = value.get(_key(value, _ROLE_KEYS))
    if isinstance(roles, list) and all(isinstance(each, list) and len(each) == len(roles) for each in value.values()):
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    return [value]


def roles_in(value: Any, roles: Roles) -> set[str]:
    """Those of a value that is plainly messages, and none for any other list or object."""
    items = _as_list(value) if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    found = set()
    for item in (each for each in map(decoded, items) if isinstance(each, dict)):
        if (kind := KINDS.get(str(item.get("type")))) in ("call", "result"):
            found.add(CALL if kind == "call" else "tool")
        elif key := _key(item, _ROLE_KEYS):
            role = roles[str(item[key])]
            has_more = key in ("speaker", "author") and len(item) > 2  # As a quotation has.
            if role in roles.known and any(name in item for name in _SPEECH) and not has_more:
                found.add(role)
        if isinstance(value, list) and item.keys() >= {"role", "content"}:
            found.add(roles[str(item["role"])])
    return found


def spells_messages(text: str, roles: Roles, last_roles: tuple[str, ...] | None = None) -> bool:
    """Whether a text that could be plain words is messages as JSON. Other JSON is what a model should write."""
    found = _LIKE_MESSAGES.match(text)
    if not found or roles[found[3]] not in roles.known:
        return False
    value = decoded(text)
    if isinstance(value, str):  # A broken list of messages must be refused, not learnt.
        return bool(found[1])
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, dict) and _key(each, _ROLE_KEYS) for each in items):
        return False
    last = items[-1]
    return bool(_key(last, _SPEECH)) and (not last_roles or roles[str(last[_key(last, _ROLE_KEYS)])] in last_roles)


def transcript_of(text: str) -> Messages:
    """The turns of a text in which "Human:" starts and "Assistant:" answers, or none for any other."""
    start = _SPEAKER.match(text)
    if not start or start[1] != "Human" or "\n\nAssistant:" not in text:
        return []
    _, *pieces = _SPEAKER.split(text)
    return [{"role": ROLES[who.lower()], "content": said} for who, said in zip(pieces[::2], pieces[1::2], strict=True)]


def last_question(messages: Messages) -> int:
    """The number of the user's last message, or 0."""
    return max((number for number, message in enumerate(messages) if message["role"] == "user"), default=0)


def _key(fields: dict[str, Any], keys: tuple[str, ...]) -> str:
    return next((key for key in keys if fields.get(key) is not None), "")


def _spoken(item: Any, where: str, roles: Roles, before: str | None) -> Messages:
    """The messages that an item of a list stands for, each with its "role" and "content" under those keys."""
    if isinstance(item, list | tuple) and len(item) == 2:
        item = {"user": item[0], "assistant": item[1]}
    if not isinstance(item, dict):
        raise mistyped(where, "a message, or a question and its answer")
    null_roles = [f"{where}.{key}" for key in _ROLE_KEYS if key in item]
    # Templates test for a key, so one that a table has filled with a null would send them down a wrong branch.
    item = {key: value for key, value in item.items() if not (isinstance(value, float | None) and is_empty(value))}
    if "parts" in item and not _key(item, _ROLE_KEYS):
        item["role"] = "user"  # As Gemini takes it.
    if key := _key(item, _ROLE_KEYS):
        if not isinstance(role := item.pop(key), str):
            raise mistyped(f"{where}.{key}", "a string")
        if item.get("type") == "message":
            del item["type"]
        # A table has a blank where a message lacks the key, so one that holds something goes first.
        key = next((key for key in _CONTENT_KEYS if not is_empty(item.get(key))), _key(item, _CONTENT_KEYS))
        said = {"content": item.pop(key)} if key else {}
        if key == "parts" and isinstance(parts := decoded(said["content"]), list):
            said["content"] = [typed(part, f"{where}.parts") for part in parts]
        elif role.lower() == "function" and "function" not in roles.given and _is_a_call(said | item, before):
            role = CALL
        return [{"role": roles[role], **said, **item} | said]
    if (kind := KINDS.get(str(item.get("type")))) in ("call", "result"):  # OpenAI's Responses API
        return [{"role": CALL, "content": item} if kind == "call" else {"role": "user", "content": [item]}]
    spelt = {str(key).lower(): key for key in item}
    keys = {role: spelt[key] for role, names in _EXCHANGE.items() if (key := _key(spelt, names))}
    turns = [{"role": role, "content": item.pop(key)} for role, key in keys.items()]
    if null_roles and not turns:
        raise RecordError(f'the field "{null_roles[0]}" is null', MEND, kind="null_field", field=null_roles[0])
    if not turns:
        found = ", ".join(str(key)[:80] for key in list(item)[:20]) or "none"
        raise RecordError(
            f'no field "{where}.role" (found: {found})', MEND, kind="missing_field", field=f"{where}.role"
        )
    turns[-1] = item | turns[-1]
    return [turn for turn in turns if turn["content"] or turn["role"] != "system"]


def _is_a_call(message: dict[str, Any], before: str | None) -> bool:
    """LMFlow's role "function" is the call. OpenAI's is the result, which follows a call and has its name."""
    if message.get("name") or before == "assistant":
        return False
    call = decoded(message.get("content"))
    return before == "user" or (isinstance(call, dict) and call.keys() >= {"name", "arguments"})


def _add(messages: Messages, message: dict[str, Any], where: str) -> None:
    is_call = message["role"] == CALL
    calls = [] if not is_call else calls_of(message.pop("content", ""), where)
    for key in ("tool_calls", "function_call"):
        if not is_empty(given := message.pop(key, None)):
            calls += calls_of(given, f"{where}.{key}")
    if is_call:
        message |= {"role": "assistant", "content": ""}
    if not isinstance(message.get("content"), str | None):
        is_result = message["role"] in ("tool", "ipython") and not _has_items(decoded(message["content"]))
        message["content"] = as_json(message["content"], where) if is_result else decoded(message["content"])
    flag = take_flag(message, where)
    for key in REASONING:
        if message.get(key) and not isinstance(message[key], str):
            message[key] = Parts().words({"text": message[key]}, f"{where}.{key}")
    if _has_parts(message):
        parts = Parts.of(message["content"], f"{where}.content")
        if parts.results and parts.calls:
            raise mistyped(where, "calls or results, since their order is lost in one message")
        for result in parts.results:
            _add(messages, {key: value for key, value in result.items() if value is not None}, where)
        if parts.results and not parts.content:
            return
        calls += parts.calls
        message = parts.unused | message | {"content": parts.content or ""}
        if parts.reasoning:
            message["reasoning_content"] = "\n\n".join(parts.reasoning)
    if calls:
        message["tool_calls"] = calls
    if message == {"role": "assistant"}:  # Its content was null.
        message["content"] = ""
    _check_content(message, where)
    before = messages[-1] if messages else {}
    same_loss = (MUTED in before) == (flag is False) or (flag is None and "tool_calls" in before)
    goes_on = before.get("role") == message["role"] == "assistant"
    if goes_on and is_call and "tool_calls" in before and not same_loss:
        raise only_in_part(where)
    if goes_on and is_call and same_loss:
        # Calls that are written as messages of their own belong to one turn, with the words before them.
        before.setdefault("tool_calls", []).extend(calls)
        messages[-1] = message | before
    elif goes_on and not is_call and _only_thinks(before) and isinstance(words := message.get("content"), str):
        # ms-swift writes a thought and its answer as two messages, to mark each.
        if not same_loss:
            raise only_in_part(where)
        messages[-1] = before | message | {"content": before["content"] + words}
    else:
        messages.append(message | {MUTED: True} if flag is False and message["role"] == "assistant" else message)


def _only_thinks(message: dict[str, Any]) -> bool:
    words = message.get("content")
    return isinstance(words, str) and words.rstrip().endswith(END_OF_THOUGHT) and "tool_calls" not in message


def _check_content(message: dict[str, Any], where: str) -> None:
    content, name = message.get("content"), f"message {where.rpartition('.')[2]}"
    if content is None and "tool_calls" not in message:
        found = ", ".join(str(key)[:80] for key in list(message)[:20])
        raise RecordError(f"{name} has no content (found: {found})", MEND, kind="missing_field", field="content")
    if not (isinstance(content, str | list | None) or message["role"] in ("tool", "ipython")):
        problem = f"the content of {name} is neither a string nor a list of parts"
        raise RecordError(problem, MEND, kind="mistyped_field", field="content")


def _has_items(content: Any) -> bool:
    """Their bytes are no JSON."""
    parts = content if isinstance(content, list) else ()
    return any(isinstance(part, dict) and KINDS.get(str(part.get("type"))) in ("image", "audio") for part in parts)


def _has_parts(message: dict[str, Any]) -> bool:
    content = message.get("content")
    if not isinstance(content, list):
        return False
    if message["role"] not in ("tool", "ipython"):
        return True
    # A tool may return any list.
    return bool(content) and all(isinstance(each, dict) and str(each.get("type")) in KINDS for each in content)

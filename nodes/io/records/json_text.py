"""The slow path for JSON that the fast parser refuses: it repairs what real corpora hold, and explains the rest."""

import json
import re
from typing import Any

import numpy as np

from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.io.read.text import decode, without_bom
from tokenloom.schemas.errors import RecordError

_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")
_DEPTH_STEP = np.zeros(256, np.int8)
_DEPTH_STEP[list(b"[{")], _DEPTH_STEP[list(b"]}")] = 1, -1


def check_depth(raw: bytes, limit: int) -> None:
    if raw.count(b"[") + raw.count(b"{") > limit:
        steps = _DEPTH_STEP[np.frombuffer(_STRING.sub(b"", raw), np.uint8)]
        if steps[steps != 0].cumsum().max(initial=0) > limit:
            problem = f"the JSON is nested deeper than max_json_depth={limit}"
            raise RecordError(problem, "Raise that option.", kind="nested_too_deep")


def parse_leniently(raw: bytes, max_depth: int) -> Any:
    """Accepts a BOM, NaN and Infinity, and turns each lone surrogate into U+FFFD."""
    check_depth(raw, max_depth)
    text = decode(without_bom(raw))
    try:
        value = json.loads(text)
    except ValueError as error:
        cause = (
            f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        if raw.lstrip().startswith(b"```"):
            cause = "the line is a Markdown fence"
        remedy = 'Write one JSON value on each line, or pass on_error="skip".'
        raise RecordError(f"broken JSON ({cause})", remedy, kind="broken_json") from None
    return without_surrogates(value)


def without_surrogates(value: Any) -> Any:
    if isinstance(value, str):
        value, replaced = _SURROGATE.subn("\ufffd", value)
        count("repaired/lone_surrogate", replaced)
    elif isinstance(value, list):
        value = list(map(without_surrogates, value))
    elif isinstance(value, dict):
        value = dict(zip(map(without_surrogates, value), map(without_surrogates, value.values()), strict=True))
    return value

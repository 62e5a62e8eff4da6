"""What a backend's error means. Backends share no error types, so this goes by status, name and text."""

import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from tokenloom.schemas.errors import printable

_WORTH_ANOTHER_TRY = (408, 425, 429, 499)
_REFUSING_TYPES = re.compile("Credentials|RefreshError|OfflineMode|InvalidU[Rr][Ll]|ParamValidation")
_GCSFS_REFUSALS = ("Forbidden: ", "Bad Request: ", "Bucket is requester pays")


def cause_of(error: Exception) -> str:
    """Without the query of a signed URL or the login of a proxy, which are secrets."""
    return printable(re.sub(r"\?\S+|(?<=//)[^/\s]*@", "", " ".join(f"{type(error).__name__}: {error}".split())))[:600]


def remedy_for_refusal(error: Exception, url: str) -> str | None:
    """None if asking again may help."""
    status, _ = _reply(error)
    by_status = isinstance(status, int) and 400 <= status < 500 and status not in _WORTH_ANOTHER_TRY
    by_type = isinstance(error, PermissionError) or _REFUSING_TYPES.search(type(error).__name__)
    if not (by_status or by_type or str(error).startswith(_GCSFS_REFUSALS)):
        return None
    if "requester pays" in str(error).lower():
        return 'To pay for the reads, put "requester_pays": True in storage_options.'
    if status == 407 or "Proxy" in type(error).__name__:
        return "Check the proxy and its login in HTTPS_PROXY or HTTP_PROXY, or add the host to NO_PROXY."
    if "OfflineMode" in type(error).__name__:
        return "Unset HF_HUB_OFFLINE, or pass a local copy."
    if url.startswith("hf://"):
        return 'Run `hf auth login`, or put a "token" in storage_options, and accept any terms on the dataset\'s page.'
    return "Check storage_options." if "://" in url else "Check its permissions."


def wait_asked_for(error: Exception) -> float:
    """The seconds in a reply's Retry-After, or in the Hub's RateLimit."""
    headers = {name.lower(): value for name, value in (_reply(error)[1] or {}).items()}
    if used_up := re.search(r"\br=0\s*;\s*t=([0-9]{1,9})", headers.get("ratelimit", "")):
        return int(used_up[1])
    text = headers.get("retry-after", "").strip()
    with suppress(ValueError, OverflowError):
        return float(text) if re.fullmatch(r"[0-9.]+", text) else parsedate_to_datetime(text).timestamp() - time.time()
    return 0


def _reply(error: Exception) -> tuple[Any, Any]:
    """The status and headers, as botocore, httpx, aiohttp or gcsfs keep them."""
    if isinstance(boto := getattr(error.__cause__, "response", None), dict):
        about, timed_out = boto.get("ResponseMetadata", {}), boto.get("Error", {}).get("Code") == "RequestTimeout"
        return 408 if timed_out else about.get("HTTPStatusCode"), about.get("HTTPHeaders")
    if hasattr(response := getattr(error, "response", None), "status_code"):
        return response.status_code, response.headers  # type: ignore[union-attr]
    return getattr(error, "status", None) or vars(error).get("code"), getattr(error, "headers", None)

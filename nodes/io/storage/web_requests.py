"""How aiohttp is to send each request, also after a redirect: with its URL as given, and by the environment's proxy."""

import re
from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

from aiohttp import ClientRequest
from yarl import URL

from tokenloom.schemas.errors import OptionError

_NOT_IN_A_URL = re.compile(r"[^\w%/:?@!$&'()*+,;=.~-]|%(?![0-9A-Fa-f]{2})", re.ASCII)


class Request(ClientRequest):
    """aiohttp's `trust_env` would also send the logins in ~/.netrc, and its `proxy` would get the session's headers."""

    def __init__(self, method: str, url: URL, *, params: Any = None, proxy: URL | None = None, **others: Any) -> None:
        # A query in a string is encoded already, and aiohttp would encode it again.
        given, params = (f"{url}?{params}", None) if isinstance(params, str) else (str(url), params)
        url = _as_given(given)
        super().__init__(method, url, params=params, proxy=proxy or _proxy_for(url), **others)


def _as_given(url: str) -> URL:
    """A signature covers the URL's spelling. So only what no URL may hold is escaped, such as a space or an é."""
    parts = urlsplit(url)
    return URL(url).join(URL.build(path=_escaped(parts.path), query_string=_escaped(parts.query), encoded=True))


def _escaped(text: str) -> str:
    return _NOT_IN_A_URL.sub(lambda found: quote(found[0], errors="surrogateescape"), text)


def _is_in_a_direct_range(host: str) -> bool:
    """urllib knows no ranges in NO_PROXY, but clusters set them."""
    for entry in getproxies().get("no", "").split(","):
        with suppress(ValueError):
            if entry.strip() == "*" or ip_address(host) in ip_network(entry.strip(), strict=False):
                return True
    return False


def _proxy_for(url: URL) -> URL | None:
    address = getproxies().get(url.scheme)
    if not address or proxy_bypass(f"{url.raw_host}:{url.port}") or _is_in_a_direct_range(url.raw_host or ""):
        return None
    try:
        proxy = URL(address if "://" in address else f"http://{address}")
    except ValueError:
        proxy = URL()
    if proxy.scheme not in ("http", "https"):
        remedy = f'Write it as "http://host:port", or add {url.host} to NO_PROXY.'
        raise OptionError(f"{url.scheme.upper()}_PROXY is not the address of an HTTP proxy. {remedy}")
    return proxy

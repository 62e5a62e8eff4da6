"""From a path or URL to its store."""

from typing import Any
from urllib.request import getproxies

import fsspec

from tokenloom.nodes.io.storage.hub import HubStore
from tokenloom.nodes.io.storage.store import LocalStore, Store
from tokenloom.nodes.io.storage.web import WebStore
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.options.common import ReadOptions

Stores = dict[Any, Store]
"""Those of one listing. Each remembers what it has asked, so that many names cost few requests."""

_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs", "http": "aiohttp"}


def is_disk(fs: Any) -> bool:
    return getattr(fs, "local_file", False) and "file" in fs.protocol


def store_of(fs: Any, path: str, options: ReadOptions) -> Store:
    if is_disk(fs):
        return LocalStore(fs, options)
    if fs.protocol == "hf" and not path.startswith("buckets/"):
        return HubStore(fs, options)
    if "https" in fs.protocol:
        return WebStore(_with_our_requests(fs, "client_kwargs", encoded=True), options)
    # gcsfs ignores proxies too. A second client looks for credentials again, so it is made only for a proxy.
    needs_proxy = "gcs" in fs.protocol and getproxies().keys() & {"http", "https"}
    return Store(_with_our_requests(fs, "session_kwargs") if needs_proxy else fs, options)


def _with_our_requests(fs: Any, session_option: str, **more: Any) -> Any:
    """The same file system, but with that option of its aiohttp session. fsspec keeps one for each set of options."""
    from tokenloom.nodes.io.storage.web_requests import Request

    session = fs.storage_options.get(session_option) or {}
    if "request_class" in session:
        return fs
    session = {"request_class": Request, "requote_redirect_url": False, **session}
    return type(fs)(*fs.storage_args, **fs.storage_options | more | {session_option: session})


def locate(url: str, options: ReadOptions, stores: Stores | None = None) -> tuple[Store, str]:
    """The store, and the path in it."""
    protocol = url.partition("://")[0]
    try:
        fs, path = fsspec.url_to_fs(url, **(options.storage_options or {}))
    except ImportError as error:
        package = _PACKAGES.get(protocol.replace("https", "http"))
        remedy = f"Run: pip install {package}" if package else str(error)
        raise OptionError(f"The backend for {protocol}:// is not installed. {remedy}") from None
    except ValueError as error:
        raise OptionError(f"Cannot open {protocol}:// ({error}). Check the URL and storage_options.") from None
    store = store_of(fs, path, options)
    if stores is not None:
        # Each signed URL has its own query, which its store sends.
        query = path.partition("?")[2] if isinstance(store, WebStore) else ""
        store = stores.setdefault((type(store), id(store.fs), query), store)
    return store, store.located(path).rstrip("/")

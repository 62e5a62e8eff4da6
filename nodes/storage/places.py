"""From a path or URL to its store."""

from typing import Any

import fsspec

from tokenloom.nodes.storage.retry import in_thread, retried
from tokenloom.nodes.storage.store import LocalStore, Store
from tokenloom.nodes.storage.web import WebStore
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.options.common import ReadOptions

_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs", "http": "aiohttp"}


def store_of(fs: Any, options: ReadOptions) -> Store:
    if getattr(fs, "local_file", False) and "file" in fs.protocol:
        return LocalStore(fs, options)
    return WebStore(fs, options) if "https" in fs.protocol else Store(fs, options)


def locate(url: str, options: ReadOptions) -> tuple[Store, str, dict[str, Any]]:
    """The store, the path in it, and what belongs in the `meta` of each file found there."""
    protocol = url.partition("://")[0]
    try:
        fs, path = fsspec.url_to_fs(url, **(options.storage_options or {}))
    except ImportError as error:
        package = _PACKAGES.get(protocol.replace("https", "http"))
        remedy = f"Run: pip install {package}" if package else str(error)
        raise OptionError(f"The backend for {protocol}:// is not installed. {remedy}") from None
    except ValueError as error:
        raise OptionError(f"Cannot open {protocol}:// ({error}). Check the URL and storage_options.") from None
    store = store_of(fs, options)
    meta: dict[str, Any] = {}
    if isinstance(store, WebStore):
        path, meta = store.without_query(path)
    elif protocol == "hf" and not path.startswith("buckets/"):
        path, meta["revision"] = retried(
            lambda: in_thread(lambda: _pinned(fs, path), options.read_timeout), url, options
        )
    return store, path.rstrip("/"), meta


def _pinned(fs: Any, path: str) -> tuple[str, str]:
    """The path at the commit that its branch has now, so that a push during the run changes nothing."""
    from huggingface_hub import HfApi

    place = fs.resolve_path(path)
    api = HfApi(endpoint=fs.endpoint, token=fs.token)
    commit = api.repo_info(place.repo_id, repo_type=place.repo_type, revision=place.revision).sha
    prefix = "" if place.repo_type == "model" else f"{place.repo_type}s/"
    return f"{prefix}{place.repo_id}@{commit}/{place.path_in_repo}", str(commit)

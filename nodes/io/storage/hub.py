"""Repositories on the Hugging Face Hub. Its file system reads far ahead of each range, so we send our own requests."""

import re
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

from tokenloom.nodes.io.storage.retry import in_thread, retried
from tokenloom.nodes.io.storage.store import Entry, Store
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.files import DataFile

_PATH = re.compile(
    r"(?:(?P<kind>dataset|model|space)s/)?+(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(?P<inside>.*))?",
    re.DOTALL,
)
_FOLDERS_WORTH_A_TREE = 32
_FORM = 'Write it as "hf://datasets/org/name", as in the address of its page.'


class HubStore(Store):
    def located(self, path: str) -> str:
        """At the commit that its branch has now, so that a push during the run changes nothing."""
        if not (place := _PATH.fullmatch(path)):
            raise OptionError(f"{self.url(path)} names no repository with its namespace. {_FORM}")
        root = f"{place['kind']}s/{place['repo']}" if place["kind"] in ("dataset", "space") else place["repo"]
        commit = self.remembered((root, place["revision"]), lambda: self._commit(place))
        return f"{root}@{commit}/{place['inside'] or ''}"

    def revision(self, path: str) -> str | None:
        return path.partition("@")[2].partition("/")[0] or None

    def _commit(self, place: re.Match[str]) -> str:
        from huggingface_hub import errors

        url, revision = self.url(place.string), place["revision"] and unquote(place["revision"])

        def ask() -> str:
            try:
                return str(self._api().repo_info(place["repo"], repo_type=place["kind"], revision=revision).sha)
            except errors.GatedRepoError:
                raise
            except (errors.RepositoryNotFoundError, errors.HFValidationError):
                problem = f"the Hub has no {place['kind'] or 'model'} {place['repo']!r} that you may read"
                raise OptionError(f"{url}: {problem}. {_FORM} If it is private, run `hf auth login`.") from None
            except errors.RevisionNotFoundError:
                raise OptionError(f"{url}: there is no revision {revision!r}. Name a branch, tag or commit.") from None

        return retried(lambda: in_thread(ask, self.options.read_timeout), url, self.options)

    def current(self, path: str) -> Entry | None:
        """A commit never changes, and its folders are listed quickly."""
        place = _PATH.fullmatch(path)
        if not (place and place["inside"]):
            return Entry(path, is_folder=True) if place else None
        with suppress(FileNotFoundError):
            return self.listing(path.rpartition("/")[0]).get(path)
        return None

    def expect_below(self, folder: str, only: Iterable[Entry] | None = None) -> None:
        """The Hub lists a whole tree a thousand entries at a time, and counts each request against a small limit."""
        if folder in self._listings:
            wanted = self.children(folder) if only is None else only
            if sum(one.is_folder and one.path not in self._listings for one in wanted) < _FOLDERS_WORTH_A_TREE:
                return
        entries = self._tree(folder, recursive=True)
        listings: dict[str, dict[str, Entry]] = {folder: {}} | {one.path: {} for one in entries if one.is_folder}
        for entry in entries:
            listings[entry.path.rpartition("/")[0]][entry.path] = entry
        self._listings |= listings

    def _children(self, folder: str) -> list[Entry]:
        return self._tree(folder, recursive=False)

    def _tree(self, folder: str, recursive: bool) -> list[Entry]:
        """The client's own `list_repo_tree` sleeps through a rate limit, which we could not tell from a stall."""
        from huggingface_hub import errors
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

        if not (place := _PATH.fullmatch(folder)):
            raise FileNotFoundError(folder)
        root = folder.removesuffix(f"/{place['inside']}") if place["inside"] else folder
        tree = f"{self.fs.endpoint}/api/{place['kind'] or 'model'}s/{place['repo']}/tree/{place['revision']}"
        inside = f"/{quote(place['inside'], safe='')}" if place["inside"] else ""
        url, seconds = f"{tree}{inside}?recursive={str(recursive).lower()}", self.options.read_timeout

        def page() -> tuple[list[Any], str]:
            reply = get_session().get(url, headers=build_hf_headers(token=self.fs.token), timeout=seconds)
            try:
                hf_raise_for_status(reply)
            except errors.EntryNotFoundError:
                raise FileNotFoundError(folder) from None
            return reply.json(), reply.links.get("next", {}).get("url", "")

        entries = []
        while url:
            found, url = retried(lambda: in_thread(page, seconds), self.url(folder), self.options)
            for one in found:
                size = one["size"] if one["type"] == "file" else None
                entries.append(Entry(f"{root}/{one['path']}", size is None, size))
        return entries

    def _fetch(self, file: DataFile, start: int, stop: int, write: Callable[[bytes], Any]) -> None:
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

        root, _, pinned = file.path.partition("@")
        url = f"{self.fs.endpoint}/{root}/resolve/{quote(pinned)}"
        parts: list[bytes] = []
        seconds, over = self.options.read_timeout, threading.Event()

        def download() -> None:
            span = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            headers = build_hf_headers(token=self.fs.token) | span
            with get_session().stream("GET", url, headers=headers, timeout=seconds, follow_redirects=True) as reply:
                hf_raise_for_status(reply)
                at = start if reply.status_code == 206 else 0
                for data in reply.iter_bytes():
                    parts.append(data[max(0, start - at) : max(0, stop - at)])
                    at += len(data)
                    if over.is_set() or at > stop:
                        return

        try:
            in_thread(download, seconds, lambda: sum(map(len, parts)))
        finally:
            over.set()
            write(b"".join(parts.copy()))

    def _api(self) -> Any:
        from huggingface_hub import HfApi

        return HfApi(endpoint=self.fs.endpoint, token=self.fs.token)

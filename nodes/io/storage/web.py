"""HTTP. fsspec's own reads take a 503 for a missing file and trust a server to honour Range, so we send our own."""

import re
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, cast
from urllib.parse import quote, unquote

from msgspec import structs

from tokenloom.nodes.core.background import at_once
from tokenloom.nodes.io.storage.retry import call, on_loop, retried
from tokenloom.nodes.io.storage.store import Entry, Store, Write, changed, check_same
from tokenloom.schemas.files import DataFile


class WebStore(Store):
    def located(self, path: str) -> str:
        path, mark, query = path.partition("?")
        self.query = mark + query
        return path

    def url(self, path: str) -> str:
        return re.sub(r"//[^/]*@", "//", path, count=1)

    def name(self, path: str) -> str:
        return unquote(super().name(path))

    def expect(self, paths: Iterable[str]) -> None:
        """No page tells a file's size, so each takes a request."""
        at_once(self.entry, [path for path in dict.fromkeys(paths) if "*" not in path])

    def current(self, path: str) -> Entry | None:
        counted = [0]

        def attempt() -> Any:
            return on_loop(self.fs, self._probe(path, counted), self.options.read_timeout, lambda: counted[0])

        with suppress(FileNotFoundError):
            return cast(Entry, retried(attempt, self.url(path), self.options))
        return None

    def children(self, folder: str) -> list[Entry]:
        return self.remembered((folder, "links"), lambda: self._children(folder))

    def _children(self, folder: str) -> list[Entry]:
        """The links of an index page."""
        # fsspec would take a query in the page's URL for a part of its links.
        fs = type(self.fs)(**self.fs.storage_options | {"params": self.query[1:]}) if self.query else self.fs
        fs.invalidate_cache()
        page = partial(call, fs, "ls", self.options.read_timeout, f"{folder}/", detail=False)
        links = retried(page, self.url(folder), self.options)
        names = {link.removeprefix(f"{folder}/").removeprefix("./") for link in links}
        inside = [name for name in names if re.fullmatch(r"[^/?#]+/?", name) and name != "../"]
        return [Entry(f"{folder}/{_readable(name.rstrip('/'))}", name.endswith("/")) for name in inside]

    def copy(self, file: DataFile, start: int, stop: int, write: Write) -> None:
        self.query = file.query
        reached, received = start, 0

        async def download() -> None:
            nonlocal reached, received
            async with self._get(file.path, reached, stop) as reply:
                check_same(file, _described(file.path, reply))
                at = int(reply.headers["Content-Range"].split()[1].partition("-")[0]) if reply.status == 206 else 0
                if at > reached:
                    raise OSError(f"the reply starts at byte {at:,}, not {reached:,}")
                async for data in reply.content.iter_any():
                    wanted = data[reached - at : stop - at]
                    write(wanted)
                    at, reached, received = at + len(data), reached + len(wanted), received + len(data)
                    if reached == stop:
                        return
            raise OSError(f"the reply ends at byte {reached:,}, not {stop:,}")

        def attempt() -> None:
            on_loop(self.fs, download(), self.options.read_timeout, lambda: received)

        try:
            retried(attempt, file.url, self.options, lambda: reached)
        except FileNotFoundError:
            raise changed(file, "it is gone") from None

    async def _probe(self, path: str, counted: list[int]) -> Entry:
        """Asks for one byte, since a signed URL may not allow HEAD."""
        async with self._get(path, 0, 1) as reply:
            entry = _described(path, reply)
            if entry.size is not None or entry.is_folder:
                return entry
        async with self._get(path, 0, None) as reply:
            counted[0] = 0
            async for data in reply.content.iter_any():
                counted[0] += len(data)
        return structs.replace(entry, size=counted[0])

    @asynccontextmanager
    async def _get(self, path: str, start: int, stop: int | None) -> AsyncIterator[Any]:
        from aiohttp import ClientTimeout

        keywords = dict(self.fs.kwargs)
        span = f"bytes={start}-{stop - 1 if stop else ''}"
        keywords["headers"] = {**keywords.get("headers", {}), "Range": span, "Accept-Encoding": "identity"}
        keywords["timeout"] = ClientTimeout()  # The caller watches the progress.
        session = await self.fs.set_session()
        async with session.get(self.fs.encode_url(path + self.query), auto_decompress=False, **keywords) as reply:
            if reply.status in (404, 410):
                raise FileNotFoundError(path)
            if reply.status != 416:  # The range is past the end: the file is empty, or has shrunk.
                reply.raise_for_status()
            yield reply


def _readable(link: str) -> str:
    """The name as it is on a disk, so that files have the same order. Only what would change the URL stays escaped."""
    return re.sub(r"[%?#/]", lambda found: quote(found[0], safe=""), unquote(link))


def _described(path: str, reply: Any) -> Entry:
    total = reply.headers.get("Content-Range", "").rpartition("/")[2]
    size = int(total) if total.isdecimal() else {200: reply.content_length, 416: 0}.get(reply.status)
    stamp = reply.headers.get("ETag") or reply.headers.get("Last-Modified")
    is_folder = reply.content_type == "text/html" and reply.url.path.endswith("/")
    return Entry(path, is_folder, size, stamp, seekable=reply.status != 200)

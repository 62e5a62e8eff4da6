"""A folder served on loopback as plain HTTP, as the Hub, as S3 or as Google Cloud Storage, counting what it sends."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote

COMMIT = "c0" * 20
PAGE = 100


class Files(BaseHTTPRequestHandler):
    """It does to each request the next of the server's `faults`: a status, a whole reply, "cut", "stall" or "drip"."""

    def do_GET(self):
        path, _, query = self.path.partition("?")
        self.fault, self.query = next(self.server.faults, None), dict(parse_qsl(query))
        self.server.requests.append((self.path, self.headers["Range"]))
        if isinstance(self.fault, int | tuple):
            fault, self.fault = self.fault, None
            return self.reply(*fault) if isinstance(fault, tuple) else self.reply(fault)
        return self.answer(unquote(path)[1:])

    do_HEAD = do_GET

    def answer(self, name):
        path = self.server.root / name
        if not path.is_dir():
            return self.send_file(path)
        if not name.endswith("/"):
            return self.reply(301, {"Location": f"{self.path}/"})
        links = [f'<a href="{quote(child.name)}{"/" * child.is_dir()}">x</a>' for child in path.iterdir()]
        return self.reply(200, {"Content-Type": "text/html"}, "".join(links).encode())

    def send_file(self, path):
        if not path.is_file():
            return self.reply(404)
        data, headers, span = path.read_bytes(), {"ETag": str(path.stat().st_mtime_ns)}, self.headers["Range"]
        if not (self.server.ranges and span):
            return self.reply(200, headers, data)
        first, last = (int(edge or len(data)) for edge in span.removeprefix("bytes=").split("-"))
        if first >= len(data):
            return self.reply(416, {"Content-Range": f"bytes */{len(data)}"})
        headers["Content-Range"] = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
        self.server.sent.append(len(data[first : last + 1]))
        return self.reply(206, headers, data[first : last + 1])

    def page_of(self, folder, token, pattern="*"):
        """Some of a folder's children by their names in the store, and the token for the next."""
        children, first = sorted(folder.glob(pattern)), int(self.query.get(token, 0))
        page = {str(child.relative_to(self.server.root)): child for child in children[first : first + PAGE]}
        return page, str(first + PAGE) if children[first + PAGE :] else None

    def send_json(self, value, headers=None):
        self.reply(200, {"Content-Type": "application/json", **(headers or {})}, json.dumps(value).encode())

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in ((headers or {}) | ({"Content-Length": len(body)} if self.server.lengths else {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if self.fault == "drip":
            for at in range(len(body)):
                self.wfile.write(body[at : at + 1])
                self.server.closing.wait(0.02)
            return
        self.wfile.write(body[: len(body) // 2] if self.fault else body)
        if self.fault:
            self.server.closing.wait(60 if self.fault == "stall" else 0.02)

    def log_message(self, *_):
        pass


class Hub(Files):
    """The dataset org/name."""

    def answer(self, name):
        repo, api = "datasets/org/name", "api/datasets/org/name"
        if name in (api, f"{api}/revision/main", f"{api}/revision/refs/convert/parquet"):
            return self.send_json({"id": "org/name", "sha": self.server.head})
        name = name.replace(self.server.head, COMMIT)
        if name == f"{api}/revision/{COMMIT}":
            return self.send_json({"id": "org/name", "sha": COMMIT})
        if name.startswith(f"{api}/revision/"):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if name.startswith(f"{repo}/resolve/{COMMIT}/"):
            return self.send_file(self.server.root / name.split("/", 5)[5])
        if not name.startswith(f"{api}/tree/{COMMIT}"):
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        folder = self.server.root / name.partition(COMMIT)[2].lstrip("/")
        if not folder.is_dir():
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        recursive = self.query.get("recursive", "false").lower()
        page, more = self.page_of(folder, "cursor", "**/*" if recursive == "true" else "*")
        entries = [
            {"type": "directory" if path.is_dir() else "file", "path": name, "size": path.stat().st_size, "oid": "0"}
            for name, path in page.items()
        ]
        link = f'<{self.server.url}{self.path.partition("?")[0]}?recursive={recursive}&cursor={more}>; rel="next"'
        return self.send_json(entries, more and {"Link": link})


class S3(Files):
    def answer(self, name):
        if key := name.partition("/")[2]:
            return self.send_file(self.server.root / key)
        page, more = self.page_of(self.server.root / self.query.get("prefix", ""), "continuation-token")
        parts = [
            f"<CommonPrefixes><Prefix>{name}/</Prefix></CommonPrefixes>"
            if path.is_dir()
            else f"<Contents><Key>{name}</Key><Size>{path.stat().st_size}</Size>"
            f"<ETag>{path.stat().st_mtime_ns}</ETag></Contents>"
            for name, path in page.items()
        ]
        parts += [f"<IsTruncated>true</IsTruncated><NextContinuationToken>{more}</NextContinuationToken>"] * bool(more)
        return self.reply(200, {}, f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode())


class Gcs(Files):
    def answer(self, name):
        key = name.partition("/b/bucket/o/")[2]
        if name.startswith("download/"):
            return self.send_file(self.server.root / key)
        if key:
            return self.send_json(self.described(key)) if (self.server.root / key).is_file() else self.reply(404)
        page, more = self.page_of(self.server.root / self.query.get("prefix", ""), "pageToken")
        folders = [f"{name}/" for name, path in page.items() if path.is_dir()]
        files = [self.described(name) for name, path in page.items() if path.is_file()]
        listed = {"kind": "storage#objects", "items": files, "prefixes": folders}
        return self.send_json(listed | ({"nextPageToken": more} if more else {}))

    def described(self, name):
        about = (self.server.root / name).stat()
        return {"bucket": "bucket", "name": name, "size": str(about.st_size), "etag": str(about.st_mtime_ns)}


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """Clients hang up on purpose."""


@contextmanager
def serving(root, handler=Files):
    with _Server(("127.0.0.1", 0), handler) as server:
        server.root, server.faults, server.closing = root, iter(()), threading.Event()
        server.requests, server.sent, server.head = [], [], COMMIT
        server.url, server.ranges, server.lengths = f"http://127.0.0.1:{server.server_port}", True, True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


def stay_on_loopback(monkeypatch):
    """Refuses any other host, by name or by number: aiohttp connects to a number without looking it up."""

    def guard(owner, name, host_in):
        def guarded(*arguments, **keywords):
            if (host := host_in(*arguments, **keywords)) != "127.0.0.1":
                raise PermissionError(f"A client asked for {host}.")
            return call(*arguments, **keywords)

        call = getattr(owner, name)
        monkeypatch.setattr(owner, name, guarded)

    guard(socket, "getaddrinfo", lambda host, *_, **__: host)
    for name in "connect", "connect_ex":
        guard(socket.socket, name, lambda _, address: address[0])
    monkeypatch.setenv("no_proxy", "*")  # A proxy on loopback would pass a request on.
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")

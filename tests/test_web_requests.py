"""Signed URLs and proxies. The proxies here answer for themselves, and pass nothing on."""

import os
from base64 import b64encode
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from helpers import unique_documents, write_jsonl
from reading import read
from servers import S3, Files, Gcs, Hub, serving, stay_on_loopback

from tokenloom import graphs
from tokenloom.nodes.media import read_item
from tokenloom.schemas import OptionError, ReadError
from tokenloom.tools.prepare import prepare

RECORDS = unique_documents(3)
SIGNED = "?Credential=secret%2F2026%2faws4&Signature=a%2Bb%3D%7E+c~&Expires=10%3A00"
PROXY_LOGIN = f"Basic {b64encode(b'me:hush@').decode()}"


class Signing(Files):
    def answer(self, name):
        return super().answer(name) if self.path.endswith(SIGNED) else self.reply(403)

    def reply(self, status, headers=None, body=b""):
        """Sends a folder on to its page with the query kept."""
        return super().reply(status, {"Location": self.path.replace("?", "/?")} if status == 301 else headers, body)


def redirecting_to(target):
    class Redirecting(Files):
        def answer(self, name):
            return self.reply(302, {"Location": target})

    return Redirecting


def as_proxy(handler):
    class Proxy(handler):
        def do_GET(self):
            self.path = urlsplit(self.path)._replace(scheme="", netloc="").geturl()
            return super().do_GET()

        do_HEAD = do_GET

        def do_CONNECT(self):
            self.server.requests.append((self.path, None))
            self.reply(407)

    return Proxy


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Starts a server of the one folder, which notes the logins that it gets."""
    stay_on_loopback(monkeypatch)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    write_jsonl(tmp_path / "set/a.jsonl", RECORDS)

    def start(handler=Files):
        class Noting(handler):
            def send_response(self, *arguments):
                self.server.logins.add((self.headers["Authorization"], self.headers["Proxy-Authorization"]))
                super().send_response(*arguments)

        server = servers.enter_context(serving(tmp_path, Noting))
        server.logins = set()
        return server

    with ExitStack() as servers:
        yield start


def test_a_signed_url_is_sent_as_given(serve, tmp_path):
    signing = serve(Signing)
    url = f"{signing.url}/set/a.jsonl{SIGNED}"
    for one in url, f"{serve(redirecting_to(url)).url}/b.jsonl":
        assert read(one) == RECORDS
        assert read_item(one) == (tmp_path / "set/a.jsonl").read_bytes()
    assert read(f"{signing.url}/set{SIGNED}") == RECORDS


def test_a_signature_reaches_the_manifest_but_no_state_or_message(serve, tmp_path):
    signing, options = serve(Signing), {"seq_len": 2, "batch_size": 1}
    prepare("pretrain", [{"input_ids": [5, 6]}] * 4, out=tmp_path / "out", holdout=1, workers=0)
    url = f"{signing.url}/out/part-000000.bin{SIGNED}"
    with pytest.raises(OptionError, match="holds only the subset") as refused:
        graphs.pretrain(url, holdout=2, **options)
    with pytest.raises(ReadError, match="403") as expired:
        read(f"{serve(redirecting_to(f'{url}0')).url}/a.jsonl?secret é")
    with graphs.pretrain(url, **options) as loader:
        told = [next(iter(loader)).info.origins, loader.state_dict(), loader, refused.value, expired.value]
    assert "secret" not in str(told)


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("é 1%.jsonl?a=é b", "%C3%A9%201%25.jsonl?a=%C3%A9%20b"),
        ("%C3%a9%201%25%2Ejsonl", "%C3%a9%201%25%2Ejsonl"),
        ("set/../é 1%25.jsonl", "%C3%A9%201%25.jsonl"),
    ],
)
def test_only_what_no_url_may_hold_is_escaped(serve, tmp_path, typed, sent):
    write_jsonl(tmp_path / "é 1%.jsonl", RECORDS)
    server = serve()
    url = f"{server.url}/{typed}"
    assert read(url) == read(f"{serve(redirecting_to(url.encode().decode('latin-1'))).url}/a.jsonl") == RECORDS
    assert {path for path, _ in server.requests} == {f"/{sent}"}


@pytest.mark.parametrize(
    ("handler", "base", "access"),
    [
        (Files, None, lambda url: {}),
        (S3, "s3://bucket", lambda url: {"endpoint_url": url, "key": "dummy", "secret": "dummy"}),
        (Gcs, "gs://bucket", lambda url: {"endpoint_url": url, "token": "anon", "project": "dummy"}),
    ],
    ids=["http", "s3", "gs"],
)
def test_the_environments_proxy_is_used(serve, monkeypatch, handler, base, access):
    origin, proxy = serve(handler), serve(as_proxy(handler))
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    assert read(f"{base or origin.url}/set", storage_options=access(origin.url)) == RECORDS
    assert (bool(proxy.requests), origin.requests) == (True, [])


def test_no_proxy_may_name_a_range(serve, monkeypatch):
    origin, proxy = serve(), serve(as_proxy(Files))
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    monkeypatch.setenv("NO_PROXY", "example.org, 127.0.0.0/8")
    assert (read(f"{origin.url}/set"), proxy.requests) == (RECORDS, [])


def test_each_hop_has_its_own_route_and_no_login_strays(serve, monkeypatch, tmp_path):
    inside, outside = serve(), serve()
    proxy = serve(as_proxy(redirecting_to(f"{inside.url}/set/a.jsonl")))
    (tmp_path / "netrc").write_text("default login me password private\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("HTTP_PROXY", f"me:hush%40@127.0.0.1:{proxy.server_port}")
    monkeypatch.setenv("NO_PROXY", f"example.org, 127.0.0.1:{inside.server_port}")
    assert read(f"{outside.url}/a.jsonl", storage_options={"headers": {"Authorization": "own"}}) == RECORDS
    assert (proxy.logins, outside.logins, inside.logins) == ({("own", PROXY_LOGIN)}, set(), {(None, None)})


def test_a_tunnel_gets_the_proxys_login_alone_and_its_refusal_is_explained(serve, monkeypatch):
    host, proxy = f"127.0.0.1:{serve().server_port}", serve(as_proxy(Files))
    monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", "//me:hush%40@"))
    with pytest.raises(ReadError, match=r"a\.jsonl: access is refused .*407.*HTTPS_PROXY") as raised:
        read(f"https://{host}/a.jsonl", storage_options={"client_kwargs": {"headers": {"Authorization": "own"}}})
    assert (proxy.requests, proxy.logins) == ([(host, None)], {(None, PROXY_LOGIN)})
    assert "hush" not in str(raised.value)
    monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("http", "socks5"))
    with pytest.raises(OptionError, match="HTTPS_PROXY is not the address of an HTTP proxy"):
        read(f"https://{host}/a.jsonl")


def test_the_hubs_redirect_is_sent_as_given(serve):
    signing = serve(Signing)

    class Handing(Hub):
        def send_file(self, path):
            return self.reply(302, {"Location": f"{signing.url}/set/a.jsonl{SIGNED}"})

    access = {"endpoint": serve(Handing).url, "token": False}
    assert read("hf://datasets/org/name/set", storage_options=access) == RECORDS

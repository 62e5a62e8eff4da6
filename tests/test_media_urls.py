"""Items on a web server of the test's own."""

import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import take, tokenizer, write_jsonl

from tokenloom import graphs
from tokenloom.nodes.media import read_item
from tokenloom.schemas import ReadError, RecordError

TEXT = {"name": "text", "token": "<file>", "data_key": "files", "token_width": 1, "preprocess": read_item}


@contextmanager
def serving(folder, failures=0):
    """Yields its URL and the Authorization of each request. The first requests get a 503."""
    logins = []

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            logins.append(self.headers["Authorization"])
            return self.send_error(503) if len(logins) <= failures else super().do_GET()

        def log_message(self, *words):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", logins
        finally:
            server.shutdown()


def write_chat(folder, *files):
    (folder / "a.txt").write_text("content")
    messages = [{"role": "user", "content": "<file>" * len(files)}, {"role": "assistant", "content": "a"}]
    return write_jsonl(folder / "chats.jsonl", [{"messages": messages, "files": files}])


def items_of(data, **options):
    options |= {"tokenizer": tokenizer(), "seq_len": 64, "batch_size": 1, "engine": "reference"}
    return take(graphs.multimodal(data, modalities=[TEXT], **options))[0]["text"][0]


def test_a_failing_read_is_retried_and_never_skipped(tmp_path):
    with serving(tmp_path, failures=2) as (url, _):
        assert items_of(write_chat(tmp_path, f"{url}/a.txt")) == [b"content"]
    with serving(tmp_path, failures=1000) as (url, _), pytest.raises(ReadError, match=r"(?s)503.*chats\.jsonl, line 1"):
        items_of(write_chat(tmp_path, f"{url}/a.txt"), on_error="skip", retry_seconds=0.1)


def test_a_missing_url_is_a_bad_record_and_its_signature_stays_secret(tmp_path):
    with serving(tmp_path) as (url, _), pytest.raises(RecordError, match=r"line 1: there is no file '\S+/b\.txt'"):
        items_of(write_chat(tmp_path, f"{url}/b.txt?signature=secret"))


def test_a_login_goes_to_the_datas_host_alone(tmp_path):
    with serving(tmp_path) as (home, at_home), serving(tmp_path) as (other, elsewhere):
        write_chat(tmp_path, "a.txt", f"{home}/a.txt", f"{other}/a.txt")
        items = items_of(f"{home}/chats.jsonl", storage_options={"headers": {"Authorization": "dummy"}})
    assert (items, set(at_home), set(elsewhere)) == ([b"content"] * 3, {"dummy"}, {None})

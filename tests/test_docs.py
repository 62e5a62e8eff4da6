"""The manual's code runs, and its links lead somewhere."""

import re
from unittest.mock import patch

import pytest
from helpers import ROOT, sentences, write_jsonl

from tokenloom.nodes import Encoder

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module", autouse=True)
def each_tokenizer_loaded_once():
    """The pages name the same few again and again, and loading one takes longer than all else that they do."""
    made, make = {}, Encoder.of

    def once(options):
        if not isinstance(options.tokenizer, str):
            return make(options)
        key = options.tokenizer, options.special_tokens, options.engine
        return made.get(key) or made.setdefault(key, make(options))

    with patch.object(Encoder, "of", once):
        yield


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    for number in range(4):
        write_jsonl(tmp_path / "data" / f"part-{number}.jsonl.zst", [{"text": t} for t in sentences(100, number, 300)])
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "page"}
    for block in BLOCK.finditer(text):
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec"), namespace)


def test_the_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^):#]+)[)#]", page.read_text("utf-8"))]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []

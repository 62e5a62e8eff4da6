"""The ways in which records hold their images and clips, and what happens to bad ones."""

import re
from base64 import b64decode, b64encode
from functools import partial
from io import BytesIO

import datasets
import numpy as np
import pytest
import torch
from helpers import write_jsonl
from PIL import ExifTags, Image, ImageFile
from servers import serving
from test_processors import assert_same, learnt, loader
from tiny_processors import chats, expected, item, processor, said, stored, write_chats

from tokenloom.nodes.media import AudioPreprocessor
from tokenloom.nodes.steps.media import files
from tokenloom.nodes.steps.pack import best_fit
from tokenloom.schemas import RecordError
from tokenloom.tools.inspect import inspect
from tokenloom.tools.validate import validate

ONE, TWO = item("image", 1), item("image", 2)
ANSWER, ASKED = {"role": "assistant", "content": "Two"}, {"type": "text", "text": "How many?"}
BASE64 = b64encode(stored(ONE)).decode()
URL = f"data:image/png;base64,{BASE64}"
qwen = partial(loader, "qwen2_5_vl")


@pytest.fixture
def folder(tmp_path):
    for name, image in ("1.png", ONE), ("2.png", TWO):
        (tmp_path / name).write_bytes(stored(image))
    return tmp_path


def asking(content, **fields):
    return {"messages": [{"role": "user", "content": content}, ANSWER], **fields}


def sharegpt(words, **fields):
    return {"conversations": [{"from": "human", "value": words}, {"from": "gpt", "value": "Two"}], **fields}


def assert_all_are(family, data, chat, **options):
    with loader(family, data, batch_size=99, **options) as made:
        (batch,) = made
        assert not made.stats()["counts"]
    assert_same(batch, expected(family, [chat] * len(batch["labels"])), "labels")
    return len(batch["labels"])


@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava_next", "gemma3", "smolvlm"])
def test_every_way_to_write_one_image(family, folder):
    parts = [{key: name} for key in ("image", "url", "path") for name in ("1.png", URL, f"file://{folder}/1.png")]
    parts = [{"type": "image"} | part for part in [*parts, {"base64": BASE64}, {"image": {"path": "1.png"}}]]
    parts += [
        {"type": "image_url", "image_url": {"url": URL, "detail": "auto"}},
        {"type": "input_image", "image_url": URL},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}},
        {"inline_data": {"mime_type": "image/png", "data": BASE64}},
        {"image": {"format": "png", "source": {"bytes": BASE64}}},
    ]
    own = processor(family).image_token
    records = [asking([part, ASKED]) for part in parts] + [
        asking([{"type": "image", "text": None, "index": 0}, ASKED], images=["1.png"]),
        asking("How many?", images=[{"path": "1.png", "width": ONE.width, "height": ONE.height}]),
        asking(f"{own}How many?", image=URL),
        sharegpt("<image>\nHow many?", image="1.png"),
        sharegpt("<img>any.jpg</img>\nHow many?", image=BASE64),
        {"messages": [{"role": "user", "content": "How many?", "images": [BASE64]}, ANSWER]},
        {"messages": [{"role": "user", "content": "<image>How many?", "image": "1.png"}, ANSWER]},
        sharegpt("<image>How many?", images='["1.png"]'),
        {"instruction": "<image>How many?", "output": "Two", "images": ["1.png"], "video": None},
    ]
    chat = [said("user", ONE, "How many?"), said("assistant", "Two")]
    assert assert_all_are(family, write_jsonl(folder / "a.jsonl", records), chat) == len(records)


def test_the_order_of_several_images(folder):
    first, second = ({"type": "image", "index": number} for number in range(2))
    between = {"type": "text", "text": " or "}
    records = [
        sharegpt("<image> or \n<image>", images=["1.png", "2.png"]),
        sharegpt("<|vision_start|><|image_pad|><|vision_end|> or <image>", images=["1.png", "2.png"]),
        asking([second, between, first], images=["2.png", "1.png"]),
        asking([{"type": "image", "image": "1.png"}, between, {"type": "image"}], images=["2.png"]),
    ]
    chat = [said("user", ONE, " or ", TWO), said("assistant", "Two")]
    assert assert_all_are("qwen2_5_vl", write_jsonl(folder / "a.jsonl", records), chat) == 4


def test_datasets_parquet_objects_and_urls(folder):
    chat, record = [said("user", ONE, "How many?"), said("assistant", "Two")], asking("How many?")
    table = datasets.Dataset.from_list([record | {"images": [ONE]}])
    table.to_parquet(folder / "a.parquet")
    by_path = datasets.Dataset.from_list([record | {"image": str(folder / "1.png")}]).cast_column(
        "image", datasets.Image()
    )
    objects = [record | {"image": one} for one in (ONE, np.asarray(ONE), stored(ONE), [np.asarray(ONE)])]
    for data in table, folder / "a.parquet", by_path, objects, [{"messages": chat}]:
        assert assert_all_are("qwen2_5_vl", data, chat)
    assert assert_all_are(
        "qwen2_5_vl", [record | {"photo": "1.png"}], chat, columns={"images": "photo"}, media_root=folder
    )
    with serving(folder) as server:
        assert assert_all_are("qwen2_5_vl", [record | {"image": f"{server.url}/1.png"}], chat)


def test_clips_as_people_hold_them(tmp_path):
    clip = item("audio", 0)
    (tmp_path / "a.flac").write_bytes(stored(clip, format="FLAC"))
    records = [
        asking([{"type": "audio", "audio_url": "a.flac"}, ASKED]),
        asking(
            [{"type": "input_audio", "input_audio": {"data": b64encode(stored(clip)).decode(), "format": "wav"}}, ASKED]
        ),
        sharegpt("<audio>How many?", audios=["a.flac"]),
        asking("How many?", audio={"array": clip.tolist(), "sampling_rate": 16_000}),
    ]
    chat = [said("user", clip, "How many?"), said("assistant", "Two")]
    assert assert_all_are("qwen2_audio", write_jsonl(tmp_path / "a.jsonl", records), chat) == 4


def test_a_clips_length_is_known_from_its_header_and_a_long_one_is_never_cut():
    decode, chance = AudioPreprocessor(sampling_rate=16_000), np.random.default_rng(0)
    for rate, form in (44_100, "WAV"), (8000, "FLAC"), (22_050, "OGG"), (48_000, "MP3"), (32_000, "WAV"):
        for frames in chance.integers(3000, 9000, 5):
            clip = stored(np.zeros(frames, np.float32), samplerate=rate, format=form)
            assert decode.length(clip) == len(decode(clip))
    records = [asking("What?", audio=np.zeros(samples, np.float32)) for samples in (16_000, 16_001)]
    with loader("qwen2_audio", records) as made:
        assert [len(batch["labels"]) for batch in made] == [1]
        assert made.stats()["counts"] == {"dropped/too_long_clip": 1}
    with pytest.raises(RecordError, match=r"the processor takes 1\. A clip is never cut"):
        list(loader("qwen2_audio", records, overlong="error"))


def test_turned_and_transparent_images():
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    early = stored(ONE, exif=turned)
    tag = early[(start := early.index(b"eXIf") - 4) : early.index(b"IDAT") - 4]
    late = early[:start] + early[start + len(tag) : -12] + tag + early[-12:]
    chat = [said("user", ONE.rotate(-90, expand=True), "How many?"), said("assistant", "Two")]
    assert assert_all_are("llava_next", [asking("How many?", image=one) for one in (early, late)], chat) == 2
    clear = Image.new("RGBA", (20, 20), (0, 0, 0, 0))
    chat[0] = said("user", Image.new("RGB", (20, 20), "white"), "How many?")
    assert assert_all_are("llava_next", [asking("How many?", image=stored(clear))], chat)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (sharegpt("<image><image>?", images=["1.png"]), 'asks for 2 .* "images" lists 1'),
        (sharegpt("<image>?", images=["1.png", "2.png"]), 'asks for 1 .* "images" lists 2'),
        (sharegpt("<image>?"), 'columns={"images": ...}. If <image> is plain text'),
        (asking([{"type": "image", "image": "1.png"}], images=["2.png"]), 'ignore_fields=["images"]'),
        (asking([{"type": "image", "index": 1}], images=["2.png"]), "asks for 1"),
        (asking("What?", picture="1.png"), 'columns={"images": "picture"}.*ignore_fields=["picture"]'),
        (asking("What?", image_path="my cat.png"), '"image_path" seems to hold'),
        (asking("What?", metadata={"at": "https://127.0.0.1/1.png?w=3"}), '"metadata.at" seems to hold'),
        (sharegpt("<img>1.png</img>What?"), "asks for 1"),
        (asking("What?", image="1.png", images=["2.png"]), 'in both "images" and "image"'),
        (asking("What?", image="1.png", system="Pictures are marked <image>."), "no question says where"),
        (asking("What?", image="3.png"), r"there is no file .*3\.png"),
        (asking("What?", image="a.jsonl"), "is no image of a known format"),
        (asking("What?", image="data:image/png;base64,A"), "an item in base64 is no valid base64"),
        (asking("What?", image={"path": "1.png", "width": 9, "height": 900}), r"but claims \[9, 900\]"),
        (asking("What?", image={"path": "1.png", "width": 1, "height": 900}), "200 times as long"),
        (asking("<|video_pad|>"), r"has 1 of <\|video_pad\|>"),
        (asking("<video>", videos=["a.mp4"]), "has video, which is not read"),
        (asking([{"type": "video", "video": "a.mp4"}]), "has video, which is not read"),
        (asking("What?", audio="a.wav"), "has audio, which this processor does not take"),
    ],
)
def test_a_bad_record_is_named_or_skipped(record, message, folder):
    data = write_jsonl(folder / "a.jsonl", [asking("What?", image="1.png"), record])
    with pytest.raises(RecordError, match=r"a\.jsonl, line 2: .*" + re.sub(r'\[(?=")', r"\\[", message)):
        list(qwen(data))
    (batch,) = qwen(data, on_error="skip")
    assert batch.info.filler == [False]


def test_an_answer_may_spell_the_marker(folder):
    record = {"prompt": "<image>As SVG?", "completion": "<image> href", "image": "1.png"}
    (batch,) = qwen(data := write_jsonl(folder / "a.jsonl", [record]))
    assert learnt("qwen2_5_vl", batch) == ["<image> href<|im_end|>"]
    with pytest.raises(RecordError, match='special_tokens="text"'):
        list(loader("llava", data))
    (batch,) = loader("llava", data, special_tokens="text")
    assert learnt("llava", batch)[0].strip() == "<image> href</s>"
    assert len(batch["pixel_values"]) == 1


def test_an_answers_marker_never_takes_the_image_from_the_question_nor_gives_it(folder):
    pair = {"prompt": "What?", "chosen": "A fish", "rejected": "<image> A cat", "image": "1.png"}
    drawn = [{"role": "user", "content": "Draw"}, {"role": "assistant", "content": [ASKED, {"type": "image"}]}]
    for graph, record in [("dpo", pair), ("kto", pair), ("prompts", {"messages": drawn, "image": "1.png"})]:
        with pytest.raises(RecordError, match="no question says where the image goes"):
            list(qwen([record], graph, media_root=folder))
    chat = [said("user", "Draw"), said("assistant", "How many?", ONE)]
    assert assert_all_are("qwen2_5_vl", [{"messages": drawn, "image": "1.png"}], chat, media_root=folder)


def test_a_tools_result_may_hold_an_image():
    chat = [said("user", "Look"), said("assistant", "Wait"), said("tool", ONE, "Done"), said("assistant", "Two")]
    as_bytes = chat[2] | {"content": [{"type": "image", "image": stored(ONE)}, chat[2]["content"][1]]}
    assert assert_all_are("qwen2_5_vl", [{"messages": chat}, {"messages": [*chat[:2], as_bytes, chat[3]]}], chat) == 2


def test_paths_start_beside_each_records_own_file(tmp_path):
    for name, image in ("data/a", ONE), ("data/b", TWO), (".", item("image", 3)):
        write_jsonl(tmp_path / name / "chats.jsonl", [asking("What?", image="0.png")])
        (tmp_path / name / "0.png").write_bytes(stored(image))
    (batch,) = qwen(tmp_path / "data")
    all_chats = [[said("user", image, "What?"), said("assistant", "Two")] for image in (ONE, TWO)]
    assert_same(batch, expected("qwen2_5_vl", all_chats), "labels")


def test_the_sides_of_a_pair_share_their_images(folder):
    good, bad = ([said("user", ONE, "a"), said("assistant", words)] for words in "bc")
    bad[0] = said("user", ONE.copy(), "a")
    (batch,) = qwen([{"chosen": good, "rejected": bad}], "dpo")
    assert_same(batch, expected("qwen2_5_vl", [good, bad]), "labels", "loss_mask")
    others = {"prompt": "<image>", "chosen": "a", "rejected": "a", "images": ["1.png"], "rejected_images": ["2.png"]}
    for record in {"chosen": good, "rejected": [said("user", TWO, "a"), bad[1]]}, others:
        with pytest.raises(RecordError, match="only their answers may differ"):
            list(qwen([record], "dpo", media_root=folder))


def test_split_turns_gives_each_example_the_images_so_far(tmp_path):
    (chat,) = chats("image", (3,))
    (batch,) = qwen(write_chats(tmp_path, "image", [chat]), split_turns=True)
    assert_same(batch, expected("qwen2_5_vl", [chat[:2], chat]), "labels")


def test_an_image_that_breaks_after_its_header_costs_only_its_chat(tmp_path):
    all_chats = chats("image", (1, 1, 1))
    make = partial(qwen, write_chats(tmp_path, "image", all_chats))
    (packed,) = make(packing="best_fit")
    (broken := tmp_path / "1-0.png").write_bytes(broken.read_bytes()[:99])
    for options in {}, {"packing": "best_fit"}:
        with pytest.raises(RecordError, match=r"line 2: .*1-0\.png' cannot be decoded"):
            list(make(**options))
    (batch,) = make(on_error="skip")
    assert_same(batch, expected("qwen2_5_vl", all_chats[::2]), "labels")
    assert batch.info.global_rows == [0, 2]
    assert [(one.info.filler, one.info.num_targets > 0) for one in make(on_error="skip", batch_size=1)][1] == (
        [True],
        False,
    )
    (other,) = make(on_error="skip", packing="best_fit")
    assert torch.equal(other["input_ids"], packed["input_ids"])
    assert sorted(learnt("qwen2_5_vl", other)[0].split("<|im_end|>")) == sorted(
        "".join(learnt("qwen2_5_vl", batch)).split("<|im_end|>")
    )


@pytest.mark.parametrize("form", ["PNG", "JPEG"])
def test_a_rank_reads_the_headers_of_all_and_decodes_its_own_once(form, tmp_path, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (700, 700, 3), np.uint8)
    (tmp_path / "a").write_bytes(data := stored(Image.fromarray(noise), format=form, quality=100))
    decoded, read, prepare, whole = [], [], ImageFile.ImageFile.load_prepare, files.read_named
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", lambda image: decoded.append(prepare(image)))
    monkeypatch.setattr(files, "read_named", lambda *given: read.append(whole(*given)) or read[-1])
    records = [{"prompt": "<image>", "chosen": "a", "rejected": "bb", "image": "a"}] * 6
    assert len(list(qwen(write_jsonl(tmp_path / "a.jsonl", records), "dpo", batch_size=1, rank=1, world_size=3))) == 2
    assert len(decoded) == read.count(data) == 2
    assert max(len(part) for part in read if part != data) <= 128 << 10 < len(data) / 4


def test_images_inside_the_records_close_the_packers_window_early(monkeypatch, tmp_path):
    records = [
        asking("What?", image=f"data:;base64,{b64encode(stored(item('image', n))).decode()}") for n in range(600)
    ]
    windows, cut = [], best_fit.BestFitPack.cut
    monkeypatch.setattr(best_fit.BestFitPack, "cut", lambda node, *given: windows.append(1) or cut(node, *given))
    monkeypatch.setattr(best_fit, "MOST_HELD_BYTES", 500_000)
    with qwen(write_jsonl(tmp_path / "a.jsonl", records), packing="best_fit") as made:
        assert sum(len(row) for batch in made for row in batch.info.origins) == 600
    assert len(windows) > 2


def test_the_page_shows_each_image_beside_its_chat(folder):
    records = [sharegpt("<image>First", image="1.png"), sharegpt("Second"), sharegpt("<image>Third", image="2.png")]
    with qwen(write_jsonl(folder / "a.jsonl", records), packing="best_fit") as made:
        inspect(made, html=folder / "page.html")
        assert not validate(made).faults
    page = (folder / "page.html").read_text()
    shown = re.findall(
        r'<img src="data:image/jpeg;base64,([^"]+)".*?(\d\.png).*?image_pad.*?(First|Third)', page, re.DOTALL
    )
    sizes = {(name, word): Image.open(BytesIO(b64decode(data))).size for data, name, word in shown}
    assert sizes == {("1.png", "First"): ONE.size, ("2.png", "Third"): TWO.size}
    assert page.count("<img") == 2

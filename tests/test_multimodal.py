import json
import os
import random
import re
import threading
from functools import partial

import numpy as np
import pytest
import soxr
import torch
from helpers import (
    VECTORS,
    check_layouts,
    check_resume,
    check_vector,
    ids_and_origins,
    plain,
    sentences,
    take,
    tokenizer,
    vector_cases,
    write_jsonl,
)
from media_files import clip, picture, pixels, tone, vit, whisper
from PIL import Image

from tokenloom import graphs
from tokenloom.nodes.media import AudioPreprocessor, ImagePreprocessor, Modality, read_item
from tokenloom.schemas import DataError, OptionError, RecordError, StateError

SOUND = {"name": "audio", "token": "<sound>", "data_key": "sounds", "token_width": 3}
IMAGE = {"name": "vision", "token": "<image>", "data_key": "images", "token_width": 2}
DECODED = SOUND | {"preprocess": {"type": "audio", "sampling_rate": 16_000}}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def multimodal(data, **options):
    defaults = {"tokenizer": tokenizer(), "seq_len": 256, "batch_size": 1, "shuffle": False, "engine": "reference"}
    return graphs.multimodal(data, **defaults | {"modalities": [SOUND, IMAGE]} | options)


def chat(*turns, **fields):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)], **fields}


def with_clips(folder, count, bad=()):
    """Record i has a clip of 40 + i samples and the label [i, 0.5]."""
    records = []
    for i in range(count):
        (folder / f"{i}.wav").write_bytes(b"noise" if i in bad else clip(tone()[: 40 + i]))
        np.save(folder / f"{i}.npy", [i, 0.5])
        records.append(chat("<sound> a", sentences(1, i, 5)[0], id=i, sounds=[f"{i}.wav"], key=[f"{i}.npy"]))
    return write_jsonl(folder / "chats.jsonl", records)


def random_chats(count):
    chance, records = random.Random(0), []
    for number in range(count):
        parts = ["<sound>", "<image>", " ", "\n", "a river", "東京 café"]
        turns = ["".join(chance.choices(parts, k=chance.randint(1, 4))) for _ in range(2 * chance.randint(1, 3))]
        turns = [turn if turn.strip() else "a" for turn in turns]
        items = {m["data_key"]: [f"item {i}" for i in range("".join(turns).count(m["token"]))] for m in (SOUND, IMAGE)}
        records.append(chat(*turns, id=number, **items))
    return records


@pytest.mark.parametrize("name", vector_cases("multimodal"))
def test_vectors(name):
    check_vector(name)


@pytest.mark.parametrize(
    ("name", "engine"), [(str(VECTORS / "tokenizer"), "reference"), (SMOL, "auto")], ids=["tiny", "smol"]
)
def test_ids_are_the_templates_pieces_and_loss_is_on_the_answers(tmp_path, name, engine):
    records, own = random_chats(60), tokenizer(name)
    runs = {"<sound>": [-9634] * 3, "<image>": [-1626] * 2}
    (batch,) = multimodal(write_jsonl(tmp_path / "a.jsonl", records), tokenizer=own, engine=engine, batch_size=60)
    for record, (ids, _), labels in zip(records, ids_and_origins(batch), batch["labels"], strict=True):
        pieces = re.split("(<sound>|<image>)", own.apply_chat_template(record["messages"], tokenize=False))
        assert ids == [i for piece in pieces for i in runs.get(piece) or own.encode(piece, add_special_tokens=False)]
        answers = [re.sub("<sound>|<image>", "", turn["content"]) for turn in record["messages"][1::2]]
        assert labels[labels != -100].min() >= 0
        # An answer's first token may straddle the header's newline.
        found = own.decode(labels[labels != -100]).split("<|im_end|>")
        assert all(text in (answer, "\n" + answer) for text, answer in zip(found, [*answers, ""], strict=True))
    assert batch["audio"] == [record["sounds"] for record in records]
    assert batch["vision"] == [record["images"] for record in records]


def test_no_limit_cuts_a_run(tmp_path):
    record = chat("a", "river", "<sound><sound> a <image>", "<sound> stone", sounds=["a", "b", "c"], images=["d"])
    data = write_jsonl(tmp_path / "a.jsonl", [record])
    (whole,) = take(multimodal(data))
    ids, first_target = whole["input_ids"][0], next(i for i, label in enumerate(whole["labels"][0]) if label != -100)
    cuts_inside = 0
    for limit in range(first_target + 1, len(ids) + 1):
        loader = multimodal(data, seq_len=limit, workers=0, prefetch=0)
        (batch,) = take(loader)
        kept = batch["input_ids"][0]
        assert (kept, batch["labels"][0]) == (ids[: len(kept)], whole["labels"][0][: len(kept)])
        assert (kept.count(-9634), kept.count(-1626)) == (3 * len(batch["audio"][0]), 2 * len(batch["vision"][0]))
        assert batch["audio"][0] == record["sounds"][: len(batch["audio"][0])]
        # No more is lost than the start of the run in which the limit falls.
        assert limit - 3 < len(kept) <= limit
        assert len(kept) == limit or ids[len(kept)] == ids[limit] < 0
        assert loader.stats()["counts"].get("cut/items", 0) == 4 - len(batch["audio"][0] + batch["vision"][0])
        cuts_inside += len(kept) < limit
    assert cuts_inside == 3 * 2 + 1


def test_a_placeholder_may_be_a_token_or_begin_another(tmp_path):
    modalities = [SOUND | {"token": "<mask>", "token_id": 4}, IMAGE | {"token": "<mask>2"}]
    data = write_jsonl(tmp_path / "a.jsonl", [chat("<mask>2<mask><unk>", "a", sounds="lone", images=["b"])])
    image_id = Modality(**modalities[1]).token_id
    for special_tokens in ("text", "parse"):
        (batch,) = take(multimodal(data, modalities=modalities, special_tokens=special_tokens))
        ids = batch["input_ids"][0]
        assert ids[ids.index(image_id) :][:5] == [image_id, image_id, 4, 4, 4]
        assert (0 in ids, batch["audio"]) == (special_tokens == "parse", [["lone"]])


def test_a_template_may_write_the_placeholders(tmp_path):
    template = (
        "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{{ eos_token }}{% endfor %}"
    )
    record = chat([{"type": "image"}, {"type": "text", "text": " a"}], [{"type": "text", "text": "7"}], images=["a"])
    (batch,) = multimodal(write_jsonl(tmp_path / "a.jsonl", [record]), chat_template=template)
    assert batch["input_ids"].eq(-1626).sum() == 2
    assert tokenizer().decode(batch["labels"][batch["labels"] != -100]).strip() == "7</s>"


def test_real_processors_match_direct_calls(tmp_path):
    stereo = np.stack([tone(440, 44_100), tone(660, 44_100)], axis=1)
    (tmp_path / "a.wav").write_bytes(clip(stereo, 44_100))
    (tmp_path / "b.wav").write_bytes(clip(tone()))
    (tmp_path / "c.png").write_bytes(picture(pixels(shape=(50, 70, 4))))
    write_jsonl(tmp_path / "a.jsonl", [chat("<sound><image><sound>", "a", sounds=["a.wav", "b.wav"], images=["c.png"])])
    clips = [soxr.resample(stereo.mean(axis=1), 44_100, 16_000), tone()]
    audio = [whisper()(samples, sampling_rate=16_000, return_tensors="pt")["input_features"] for samples in clips]
    image = vit()(Image.open(tmp_path / "c.png").convert("RGB"), return_tensors="pt")["pixel_values"]

    objects = [
        Modality(**SOUND, preprocess=AudioPreprocessor("openai/whisper-tiny")),
        Modality(**IMAGE, preprocess=ImagePreprocessor("google/vit-base-patch16-224")),
    ]
    whisper().save_pretrained(tmp_path / "extractor")
    vit().save_pretrained(tmp_path / "processor")
    as_data = [
        SOUND | {"preprocess": {"type": "audio", "processor": "extractor"}},
        IMAGE | {"preprocess": {"type": "image", "processor": "processor"}},
    ]
    recipe = {"graph": "multimodal", "data": "a.jsonl", "seq_len": 64, "batch_size": 1, "modalities": as_data}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    loaders = (
        multimodal(tmp_path / "a.jsonl", modalities=objects),
        graphs.load(tmp_path / "recipe.yaml", tokenizer=tokenizer()),
    )
    for (batch,) in loaders:
        expected = [[{"input_features": each} for each in audio]], [[{"pixel_values": image}]]
        torch.testing.assert_close((batch["audio"], batch["vision"]), expected, rtol=0, atol=0)


@pytest.mark.parametrize("form", ["dataset", "dict", "parquet"])
def test_media_inside_a_dataset(tmp_path, form):
    import datasets

    struct = {"bytes": datasets.Value("binary"), "path": datasets.Value("string")}
    np.save(tmp_path / "key.npy", [1.0, 0.0])
    record = chat("<sound><image>", "a", key=["key.npy"], mood=[0.5, 1], sounds=[{"bytes": clip(tone()), "path": "x"}])
    table = datasets.Dataset.from_list([record | {"images": Image.fromarray(pixels())}])
    table = table.cast_column("sounds", datasets.List(struct))
    data = tmp_path / ("clips.parquet" if form == "parquet" else "clips")
    if form == "parquet":
        table.to_parquet(data)
    else:
        (table if form == "dataset" else datasets.DatasetDict(train=table)).save_to_disk(data)
    (batch,) = multimodal(data, modalities=[DECODED, IMAGE | {"preprocess": {"type": "image"}}], tasks=["key", "mood"])
    assert torch.equal(batch["audio"][0][0], torch.from_numpy(tone()))
    assert torch.equal(batch["vision"][0][0].permute(1, 2, 0), torch.from_numpy(pixels()))
    assert plain(batch["task_labels"]) == {"key": [[1, 0]], "mood": [[0.5, 1]]}
    assert batch["task_labels"]["mood"].dtype == torch.float32


def test_where_relative_paths_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "set/chats/a.jsonl", [chat("<sound>", "a", sounds=["./where"])])
    for folder in (".", "set", "set/chats"):
        (tmp_path / folder / "where").write_text(folder)
    (tmp_path / "set/chats/where").rename(tmp_path / "set/chats/.where")

    def start(data, name="where", **options):
        reads = SOUND | {"preprocess": lambda item: read_item(item.replace("where", name)).decode()}
        return take(multimodal(data, modalities=[reads], **options))[0]["audio"][0][0]

    assert start("set/chats") == start("set/chats/") == start([tmp_path / "set/{chats,chats}"]) == "set"
    assert (
        start("set/chats/a.jsonl", ".where")
        == start("set/*/*.jsonl", ".where")
        == start("**/*.jsonl", ".where")
        == "set/chats"
    )
    assert start("set/chats", media_root=".") == start({"a": {"data": "set/chats", "media_root": tmp_path}}) == "."


def test_a_rank_loads_only_its_own_rows_and_in_the_workers_threads(tmp_path):
    def note(item):
        with open(tmp_path / "seen", "a") as file:
            file.write(f"{item} {os.getpid()} {threading.current_thread().name}\n")

    data = with_clips(tmp_path, 12)
    for other in {*range(12)} - {1, 4, 7, 10}:
        (tmp_path / f"{other}.npy").unlink()
    take(multimodal(data, modalities=[SOUND | {"preprocess": note}], tasks=["key"], rank=1, world_size=3, workers=2))
    seen = [line.split() for line in (tmp_path / "seen").read_text().splitlines()]
    assert sorted(item for item, _, _ in seen) == ["1.wav", "10.wav", "4.wav", "7.wav"]
    assert all(int(process) != os.getpid() and "tokenloom" in thread for _, process, thread in seen)


def test_resume_and_layouts(tmp_path):
    data = with_clips(tmp_path, 23)
    make = partial(multimodal, data, modalities=[DECODED], tasks=["key"], shuffle=True, shuffle_window=1000)
    check_resume(partial(make, batch_size=5), steps=8)
    rows = check_layouts(
        make, rows_of=lambda b: zip(ids_and_origins(b), b["audio"], b["task_labels"]["key"], strict=True)
    )
    for _, (samples,), (number, _) in rows.values():
        assert len(samples) == 40 + number


def test_resume_with_fillers(tmp_path):
    data = with_clips(tmp_path, 5, bad={0, 3})
    check_resume(partial(multimodal, data, modalities=[DECODED], tasks=["key"], on_error="skip"), steps=7)


def test_a_state_checks_the_modalities_but_not_their_functions(tmp_path):
    data = with_clips(tmp_path, 2)
    state = multimodal(data, modalities=[SOUND]).state_dict()
    multimodal(data, modalities=[DECODED | {"token_id": -9634}]).load_state_dict(state)
    with pytest.raises(StateError, match="modalities was"):
        multimodal(data, modalities=[SOUND | {"token_width": 4}]).load_state_dict(state)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_an_undecodable_clip_is_named_or_becomes_a_filler(tmp_path, batch_size):
    make = partial(multimodal, with_clips(tmp_path, 8, bad={0, 2, 4}), modalities=[DECODED], tasks=["key"])
    with pytest.raises(RecordError, match=r"chats\.jsonl, line 1: '0\.wav' cannot be decoded as audio"):
        take(make())
    trained = []
    for rank, skipped in enumerate([{"skipped/bad_audio": 3}, {}]):
        loader = make(on_error="skip", rank=rank, world_size=2, batch_size=batch_size)
        batches = list(loader)
        assert (len(batches), loader.stats()["counts"]) == (4 // batch_size, skipped)
        for batch in batches:
            real = [not filler for filler in batch.info.filler]
            assert batch["task_mask"].tolist() == batch["labels"].ne(-100).any(1).tolist() == real
            # A filler too has a clip for its run, and a label.
            assert (
                batch["input_ids"].eq(-9634).sum(1).tolist()
                == [3 * len(row) for row in batch["audio"]]
                == [3] * batch_size
            )
            trained += batch["task_labels"]["key"][batch["task_mask"], 0].tolist()
    assert sorted(trained) == [1, 3, 5, 6, 7]


def test_data_in_which_no_clip_loads_is_an_error_even_when_skipping(tmp_path):
    with pytest.raises(DataError, match=r"no row's items load.*0\.wav"):
        take(multimodal(with_clips(tmp_path, 3, bad={0, 1, 2}), modalities=[DECODED], on_error="skip"))


@pytest.mark.parametrize(
    ("bad", "kind", "words"),
    [
        (
            chat("<sound><sound>", "a", sounds=["a"], key=1),
            "placeholder_count",
            'has 2 of the placeholder <sound>, but "sounds" lists 1',
        ),
        (
            chat("a", "a", images=["a"], key=1),
            "placeholder_count",
            'has 0 of the placeholder <image>, but "images" lists 1',
        ),
        (chat("<image>", "a", key=1), "placeholder_count", 'there is no field "images"'),
        ({"messages": [{"content": "a"}], "key": 1}, "missing_field", r'no field "messages\.0\.role"'),
        (chat("a", "a"), "missing_field", 'no field "key"'),
        (chat("a", "a", key=None), "null_field", '"key" is null'),
    ],
)
def test_a_bad_record_is_named_or_skipped_on_all_ranks(tmp_path, bad, kind, words):
    good = chat("a", "river", key=2)
    make = partial(multimodal, write_jsonl(tmp_path / "a.jsonl", [good, bad, good, good]), tasks=["key"])
    with pytest.raises(RecordError, match=rf"a\.jsonl, line 2: .*{words}"):
        take(make())
    for rank in range(2):
        loader = make(on_error="skip", rank=rank, world_size=2)
        assert (len(take(loader)), loader.stats()["counts"]) == (2, {f"skipped/{kind}": 1})


def test_a_file_in_which_every_record_is_dropped_gives_the_reason(tmp_path):
    data = with_clips(tmp_path, 3)
    for options, reason in [({}, "no_target: 3"), ({"overlong": "drop"}, "too_long: 3")]:
        with pytest.raises(DataError, match=f"dropped/{reason}"):
            take(multimodal(data, seq_len=6, **options))


def test_labels_of_unequal_shapes_name_both_records(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [chat("a", "a", key=[1, 2]), chat("a", "a", key=[1])])
    with pytest.raises(DataError, match=r'line 2: the label "key" has the shape \[1\], but \[2\] at .*line 1'):
        take(multimodal(data, tasks=["key"], batch_size=2))


def test_an_error_in_the_users_function_keeps_its_type_and_gains_the_place(tmp_path):
    loader = multimodal(with_clips(tmp_path, 1), modalities=[SOUND | {"preprocess": int}], on_error="skip")
    with pytest.raises(ValueError, match=r"(?s)invalid literal.*chats\.jsonl, line 1"):
        take(loader)


@pytest.mark.parametrize(
    ("modalities", "words"),
    [
        ([], "modalities is empty"),
        ([SOUND, IMAGE | {"token_id": -9634}], "2 modalities have the token_id -9634"),
        ([SOUND, IMAGE | {"name": "audio"}], "2 modalities have the name"),
        ([SOUND | {"name": "labels"}], "has that key already"),
        ([Modality(**SOUND | {"token_width": 0})], "token_width=0"),
        ([SOUND | {"token_width": 256}], "leaves no room"),
        ([SOUND | {"width": 3}], r"modalities\.0\.width"),
        ([SOUND | {"preprocess": "audio"}], 'should be a function, {"type": "audio"'),
        ([SOUND | {"preprocess": {"type": "audio"}}], "needs a positive sampling_rate"),
    ],
)
def test_wrong_modalities(modalities, words):
    with pytest.raises(OptionError, match=words):
        multimodal(VECTORS / "data/sliced_chats.jsonl", modalities=modalities)


def test_the_preset_gives_the_trainers_structure(tmp_path):
    tasks = ["vocals", "key", "genre", "mood", "instrument"]
    records = [
        chat(
            "<sound>",
            "a " * row,
            sounds=["a"],
            **{f"{task}_detection": [row] * (i + 1) for i, task in enumerate(tasks)},
        )
        for row in (1, 2)
    ]
    data = write_jsonl(tmp_path / "a.jsonl", records)
    (batch,) = graphs.preset("sonicverse", data, tokenizer=tokenizer(), batch_size=2, shuffle=False)
    assert batch.keys() == {"input_ids", "labels", "attention_mask", "audio_mert", "task_mask"}
    assert batch["input_ids"].eq(-9634).sum(1).tolist() == [60, 60] and batch["attention_mask"].dtype == torch.bool
    labels, by_row = batch["labels"]
    assert labels.shape == batch["input_ids"].shape
    assert plain(by_row) == [[[row] * size for size in (5, 4, 3, 2, 1)] for row in (1, 2)]
    ranks = [
        graphs.preset("sonicverse", data, tokenizer=tokenizer(), batch_size=1, rank=n, world_size=3) for n in range(3)
    ]
    assert [batch["task_mask"].tolist() for (batch,) in ranks] == [[True], [True], [False]]

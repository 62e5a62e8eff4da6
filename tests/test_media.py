"""The preprocessors and task labels, outside a loader."""

import io
import sys

import numpy as np
import pytest
import soxr
import torch
from media_files import clip, picture, pixels, tone, vit, whisper
from PIL import Image

from tokenloom.nodes.core.ledger import Ledger
from tokenloom.nodes.media import AudioPreprocessor, ImagePreprocessor, Modality, read_item
from tokenloom.nodes.steps.media.files import reading_from
from tokenloom.nodes.steps.media.load import task_label
from tokenloom.nodes.steps.media.root import Root
from tokenloom.schemas import OptionError, RecordError
from tokenloom.schemas.options.common import ReadOptions

samples_of = AudioPreprocessor(sampling_rate=16_000)
pixels_of = ImagePreprocessor()


@pytest.mark.parametrize(("token", "number"), [("<sound>", -9634), ("<image>", -1626)])
def test_default_ids(token, number):
    assert Modality(name="a", token=token, data_key="a", token_width=1).token_id == number


def test_every_form_of_a_clip_gives_the_same_samples(tmp_path):
    stereo = np.stack([tone(440, 44_100), tone(660, 44_100)], axis=1)
    path = tmp_path / "a[1].wav"
    path.write_bytes(data := clip(stereo, 44_100))
    (tmp_path / "a1.wav").write_bytes(clip(tone()))
    forms = [
        path,
        str(path),
        f"file://{path}",
        data,
        {"bytes": data, "path": "gone.wav"},
        {"bytes": None, "path": path},
    ]
    forms += [{"array": array, "sampling_rate": 44_100} for array in (stereo, stereo.T, stereo.T.tolist())]
    expected = soxr.resample(stereo.mean(axis=1), 44_100, 16_000)
    for form in forms:
        np.testing.assert_array_equal(samples_of(form).numpy(), expected, strict=True)
    # Away from the ends, it is the two tones as if they had been recorded at the new rate.
    np.testing.assert_allclose(expected[200:-200], ((tone(440) + tone(660)) / 2)[200:-200], atol=1e-4)


def test_whole_numbers_are_scaled_as_in_a_file():
    pcm = (tone() * 32_767).astype(np.int16)
    assert torch.equal(samples_of(pcm), samples_of(clip(pcm, format="FLAC", subtype="PCM_16")))


def test_cut_clips_are_counted():
    short = AudioPreprocessor(sampling_rate=16_000, max_seconds=0.25)
    with Ledger() as ledger:
        for seconds in (0.25, 1):
            assert torch.equal(short(clip(tone(seconds=seconds))), torch.from_numpy(tone()))
        assert ledger.counts == {"cut/audio": 1}
        AudioPreprocessor(whisper())(tone(seconds=30.5))
        assert ledger.counts == {"cut/audio": 2}
        whole = AudioPreprocessor(whisper(), processor_kwargs={"truncation": False})(tone(seconds=30.5))
        assert whole["input_features"].shape[-1] == 3050 and ledger.counts == {"cut/audio": 2}


@pytest.mark.parametrize(
    ("item", "words"),
    [
        (b"not a clip", "cannot be decoded as audio"),
        (clip(tone())[:5000], "ends before the length"),
        (clip(tone(seconds=2), format="FLAC", subtype="PCM_16")[:3000], "cannot be decoded as audio"),
        (clip(tone(seconds=0)), "no samples"),
        (clip(tone() * np.nan), "not finite"),
        (clip(tone(seconds=1), rate=1), "Raise max_record_bytes"),
        ({"array": [0.5]}, "sampling_rate"),
        ([[0.5], [0.1, 0.2]], "should be numbers"),
        ([3000, -2000], "unknown range"),
        (None, "should be a path"),
        ({"bytes": None, "path": None}, "should be a path"),
        ("nowhere.wav", "there is no file 'nowhere.wav'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_clips(item, words):
    with pytest.raises(RecordError, match=words):
        samples_of(item)


def test_a_wav_file_of_unknown_length_is_whole():
    data = clip(tone())
    at = data.index(b"data") + 4
    assert len(samples_of(data[:at] + b"\xff" * 4 + data[at + 4 :])) == len(tone())


def test_every_form_of_an_image_gives_the_same_pixels(tmp_path):
    rgb = pixels()
    (tmp_path / "a.png").write_bytes(picture(rgb))
    upright = Image.Exif()
    upright[0x0112] = 6  # The viewer is to turn it a quarter clockwise.
    forms = [tmp_path / "a.png", {"bytes": picture(rgb, "BMP"), "path": None}, rgb, Image.fromarray(rgb)]
    forms += [picture(Image.fromarray(rgb).convert("RGBA")), picture(np.rot90(rgb), exif=upright)]
    for form in forms:
        np.testing.assert_array_equal(pixels_of(form).permute(1, 2, 0).numpy(), rgb, strict=True)
    grey = rgb[..., 0]
    for form in (picture(grey), picture(grey.astype(np.uint16) * 257)):
        np.testing.assert_array_equal(pixels_of(form).numpy(), np.stack([grey] * 3))


@pytest.mark.parametrize(
    ("item", "words"),
    [
        (b"not a picture", "no image of a known format"),
        (picture(pixels(), "EPS"), "no image of a known format"),
        (picture(pixels())[:500], "cannot be decoded as an image"),
        (pixels() / 255, "should be uint8"),
    ],
    ids=["noise", "eps", "cut", "floats"],
)
def test_bad_images(item, words):
    with pytest.raises(RecordError, match=words):
        pixels_of(item)


def test_the_size_limit_holds_for_files_and_for_what_they_decode_to(tmp_path):
    (tmp_path / "large").write_bytes(bytes(5001))
    silence = clip(np.zeros(16_000), format="FLAC", subtype="PCM_16")
    with reading_from(Root.at(tmp_path, ReadOptions(max_record_bytes=5000))):
        for read, item in [(read_item, "large"), (samples_of, silence), (pixels_of, picture(Image.new("1", (99, 99))))]:
            with pytest.raises(RecordError, match="max_record_bytes"):
                read(item)


def test_only_plain_files_and_known_urls_are_read(tmp_path):
    for name, words in [
        (tmp_path, "no file|folder"),
        (f"simplecache::file://{tmp_path}/a", "not opened"),
        ("a\0", "no path"),
        ("a" * 999, "no path"),
    ]:
        with pytest.raises(RecordError, match=words):
            read_item(name)


def test_a_processor_with_a_tokenizer_gives_its_extractor():
    from transformers import AutoProcessor

    both = AutoProcessor.from_pretrained("openai/whisper-tiny")
    assert AudioPreprocessor(both).processor is both.feature_extractor


def test_wrong_arguments(tmp_path):
    with pytest.raises(OptionError, match="processor takes 16000"):
        AudioPreprocessor(whisper(), sampling_rate=24_000)
    with pytest.raises(OptionError, match="needs a positive sampling_rate"):
        AudioPreprocessor(vit())
    with pytest.raises(OptionError, match="Cannot load the image processor"):
        ImagePreprocessor(tmp_path)


@pytest.mark.parametrize(
    ("module", "make", "extra"),
    [
        ("soundfile", AudioPreprocessor, "audio"),
        ("soxr", AudioPreprocessor, "audio"),
        ("PIL", ImagePreprocessor, "images"),
    ],
)
def test_a_missing_extra_says_what_to_install(monkeypatch, module, make, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(OptionError, match=rf'pip install "tokenloom\[{extra}\]"'):
        make()


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickled_label_is_never_loaded(tmp_path):
    np.save(tmp_path / "a.npy", np.array([Touches(tmp_path / "ran")]))
    with pytest.raises(RecordError, match=r"a\.npy' is no \.npy file of numbers"):
        task_label([str(tmp_path / "a.npy")], "key")
    assert not (tmp_path / "ran").exists()


def test_labels_from_values_and_files(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray([[1, 2], [3, 4]], ">f8"))
    cases = [(3, 3, torch.int64), ([0, 0.5], [0, 0.5], torch.float32), (np.ones(2, np.int32), [1, 1], torch.int32)]
    for value, numbers, dtype in [*cases, (str(tmp_path / "a.npy"), [[1, 2], [3, 4]], torch.float64)]:
        label = task_label(value, "key")
        assert (label.tolist(), label.dtype) == (numbers, dtype)
    np.save(whole := io.BytesIO(), np.ones(9))
    (tmp_path / "cut.npy").write_bytes(whole.getvalue()[:-8])
    for bad in (None, [[1], [1, 2]], [1, "a"], {"a": 1}, str(tmp_path / "cut.npy")):
        with pytest.raises(RecordError):
            task_label(bad, "key")

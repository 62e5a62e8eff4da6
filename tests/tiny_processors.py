"""The real processor and model classes of seven families, from tiny configurations, and chats to try them on."""

import io
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers as hf
from helpers import VECTORS, sentences, write_jsonl
from PIL import Image

FAMILIES = ["llava", "llava_next", "qwen2_5_vl", "qwen3_vl", "gemma3", "smolvlm", "qwen2_audio"]
_LLAVA = (
    "{% for m in messages %}{{ m.role | upper }}: {% for part in m.content %}"
    "{{ '<image>\n' if part.type == 'image' else part.text }}{% endfor %}"
    "{{ eos_token if m.role == 'assistant' else ' ' }}{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt }}"
)
_QWEN = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_SMOL = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_GEMMA = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_LAYERS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_TILES = [[16, 32], [32, 16], [32, 32], [48, 16]]


def _template(name):
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def _tokenizer(tokens, **settings):
    made = hf.AutoTokenizer.from_pretrained(VECTORS / "tokenizer", **settings)
    made.add_tokens(tokens, special_tokens=True)
    return made


@cache
def processor(family, **images):
    if family.startswith("llava"):
        sizes = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
        patches = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        if family == "llava":
            pixels = hf.CLIPImageProcessor(**sizes, **images)
            return hf.LlavaProcessor(pixels, _tokenizer(["<image>"]), chat_template=_LLAVA, **patches)
        pixels = hf.LlavaNextImageProcessor(image_grid_pinpoints=_TILES, **sizes)
        return hf.LlavaNextProcessor(pixels, _tokenizer(["<image>"]), chat_template=_template(family), **patches)
    if family.endswith("_vl"):
        sizes = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 1024}} | images
        kinds = (hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor), (hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor)
        kind, video = kinds[family == "qwen3_vl"]
        words = _tokenizer(_QWEN, eos_token="<|im_end|>", add_bos_token=False)
        return kind(hf.Qwen2VLImageProcessor(**sizes), words, video(), chat_template=_template(family))
    if family == "gemma3":
        words = _tokenizer(["<start_of_turn>", "<end_of_turn>"], extra_special_tokens=_GEMMA)
        pixels = hf.Gemma3ImageProcessor(size={"height": 16, "width": 16})
        made = hf.Gemma3Processor(pixels, words, _template(family), image_seq_length=4)
        made.images_kwargs = made.images_kwargs | images
        return made
    if family == "smolvlm":
        tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
        words = _tokenizer(_SMOL + tiles, bos_token="<|im_start|>", add_bos_token=False)
        pixels = hf.SmolVLMImageProcessor(
            **{"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}} | images
        )
        return hf.SmolVLMProcessor(pixels, words, hf.SmolVLMVideoProcessor(), 4, _template(family))
    words = _tokenizer(["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"], eos_token="<|im_end|>", add_bos_token=False)
    return hf.Qwen2AudioProcessor(hf.WhisperFeatureExtractor(feature_size=16, chunk_length=1), words)


def model(family, seed=0, **settings):
    """Its weights are large enough for a wrong position to show."""
    torch.manual_seed(seed)
    words = processor(family).tokenizer
    number = words.convert_tokens_to_ids
    ends = {"pad_token_id": words.pad_token_id, "bos_token_id": words.bos_token_id, "eos_token_id": words.eos_token_id}
    text = _LAYERS | ends | {"vocab_size": 400, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2}
    vision = _LAYERS | {"image_size": 16, "patch_size": 8}
    if family.startswith("llava"):
        own = {"image_token_index": number("<image>"), "vision_feature_layer": -1}
        own |= {"image_grid_pinpoints": _TILES} if family == "llava_next" else {}
        text["model_type"], vision["model_type"] = "llama", "clip_vision_model"
    elif family.endswith("_vl"):
        names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
        own = dict(zip(names, number(_QWEN), strict=True))
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
        vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
        vision |= {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}
        vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    elif family == "gemma3":
        own = dict(
            zip(("boi_token_index", "eoi_token_index", "image_token_index"), number([*_GEMMA.values()]), strict=True)
        )
        own["mm_tokens_per_image"], vision["vision_use_head"] = 4, False
        text |= {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
    elif family == "smolvlm":
        own, vision["patch_size"] = {"image_token_id": number("<image>"), "scale_factor": 2, "pad_token_id": 3}, 4
    else:
        audio = {"num_mel_bins": 16, "d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2}
        audio |= {"encoder_ffn_dim": 32, "max_source_positions": 50}
        config = hf.Qwen2AudioConfig(audio_config=audio, text_config=text, audio_token_index=number("<|AUDIO|>"))
        return hf.Qwen2AudioForConditionalGeneration(config).eval()
    config = hf.AutoConfig.for_model(family, text_config=text, vision_config=vision, **own)
    made = hf.AutoModelForImageTextToText.from_config(config, **settings).eval()
    if family == "gemma3":  # It starts at zero.
        torch.nn.init.normal_(made.model.multi_modal_projector.mm_input_projection_weight)
    return made


def kind_of(family):
    return "audio" if family == "qwen2_audio" else "image"


def item(kind, seed):
    """A Pillow image, or samples that 16 bits hold exactly."""
    chance = np.random.default_rng(seed)
    if kind == "audio":
        return (chance.integers(-9000, 9000, chance.integers(2000, 16_000)) / 32768).astype(np.float32)
    return Image.fromarray(chance.integers(0, 256, (*chance.integers(8, 60, 2), 3), np.uint8))


def stored(value, **settings):
    stream = io.BytesIO()
    if isinstance(value, np.ndarray):
        soundfile.write(stream, value, **{"samplerate": 16_000, "format": "WAV"} | settings)
    else:
        value.save(stream, **{"format": "PNG"} | settings)
    return stream.getvalue()


def said(role, *parts):
    """A message in parts, of which each that is no text is an item."""
    kinds = ["text" if isinstance(one, str) else "audio" if isinstance(one, np.ndarray) else "image" for one in parts]
    return {"role": role, "content": [{"type": kind, kind: one} for kind, one in zip(kinds, parts, strict=True)]}


def chats(kind, counts=(1, 0, 2, 1, 3, 1)):
    """With so many items each, inside their parts. A third item comes in a second question."""
    found = []
    for number, count in enumerate(counts):
        items, words = [item(kind, 10 * number + at) for at in range(count)], sentences(4, number, 3)
        found.append([said("user", *items[:2], words[0]), said("assistant", words[1])])
        found[-1] += [said("user", words[2], *items[2:]), said("assistant", words[3])] if count > 2 else []
    return found


def in_files(messages, folder, name):
    """The messages with bare parts, and the list of their items' files."""
    paths, bare = [], []
    for message in messages:
        parts = [part if part["type"] == "text" else {"type": part["type"]} for part in message["content"]]
        bare.append(message | {"content": parts})
        for part in (part for part in message["content"] if part["type"] != "text"):
            paths.append(f"{name}-{len(paths)}.{'png' if part['type'] == 'image' else 'wav'}")
            (folder / paths[-1]).write_bytes(stored(part[part["type"]]))
    return bare, paths


def write_chats(folder, kind, all_chats):
    records = (in_files(chat, folder, number) for number, chat in enumerate(all_chats))
    return write_jsonl(folder / "chats.jsonl", [{"messages": chat, f"{kind}s": paths} for chat, paths in records])


def expected(family, all_chats, side="right", prompt=False, **images):
    """What the processor itself makes of them."""
    settings = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": prompt}
    padding = {"padding": True, "padding_side": side}
    return dict(processor(family, **images).apply_chat_template(all_chats, **settings, processor_kwargs=padding))

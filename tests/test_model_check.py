import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import VECTORS, take, tokenizer, write_jsonl
from peft import LoraConfig, get_peft_model
from tiny_models import SIZES, tiny
from transformers import AutoConfig, AutoModelForImageTextToText, AutoModelForMaskedLM, AutoTokenizer, LlamaForCausalLM

from tokenloom import graphs, nodes
from tokenloom.schemas import Batch, OptionError

DATA = VECTORS / "data"
LINEAR = dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "head_dim"), 8)
LINEAR |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
EXPERTS = {"num_experts_per_tok": 2, "num_hidden_layers": 4}
LEAKING = {"qwen3_5_text": LINEAR, "lfm2": {"layer_types": ["conv", "full_attention"]}, "mamba": {}, "bloom": {}}
ISOLATING = {"llama": {}, "gpt2": {}, "mixtral": EXPERTS | {"num_local_experts": 8, "output_router_logits": True}}
in_both_precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def make(graph="pretrain", data=DATA / "documents.jsonl", **options):
    return getattr(graphs, graph)(data, **{"tokenizer": tokenizer(), "seq_len": 128, "batch_size": 2, **options})


@in_both_precisions
@pytest.mark.parametrize("family", LEAKING)
def test_a_model_that_mixes_documents_is_found(family, dtype):
    model = tiny(family, dtype, initializer_range=0.1, **LEAKING[family])
    with pytest.raises(
        OptionError, match=r"(see each other|keep packed sequences apart).*unpacked rows.*isolate=False"
    ):
        make().check(model)
    assert make(isolate=False).check(model) == make("sft", DATA / "chats.json").check(model)


@in_both_precisions
@pytest.mark.parametrize("family", ISOLATING)
def test_a_sound_model_passes(family, dtype):
    assert make().check(tiny(family, dtype, **ISOLATING[family])) == ["ids", "positions", "isolation", "loss"]


def test_rounding_that_depends_on_the_other_tokens_is_no_leak():
    model = tiny()
    model.lm_head.register_forward_hook(lambda _, inputs, logits: logits * (1 + 0.02 * torch.randn_like(logits)))
    assert "isolation" in make().check(model)


@in_both_precisions
def test_what_a_model_sees_in_both_directions_is_not_taken_for_rounding(dtype):
    with pytest.raises(OptionError, match="see each other"):
        make().check(tiny("llama", dtype, initializer_range=0.1, is_causal=False))


class AddMask(nodes.Map):
    takes = gives = Batch

    def apply(self, item):
        return Batch.of(item | {"attention_mask": torch.ones_like(item["input_ids"])}, item.info)


def test_a_step_that_spoils_the_isolation_is_found():
    with pytest.raises(OptionError, match="see each other"):
        make(steps=[AddMask.step()]).check(tiny())


class Convolving(torch.nn.Module):
    """Each token also reads the one before it, unless `seq_idx` says that a document starts."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(384, 384)

    def forward(self, input_ids, seq_idx=None, **others):
        hidden = self.embedding(input_ids)
        same = 1 if seq_idx is None else (seq_idx == seq_idx.roll(1, 1))[..., None]
        return SimpleNamespace(logits=hidden + hidden.roll(1, 1) * same)


def test_a_further_key_is_offered_where_it_helps():
    with pytest.raises(OptionError, match="Pass cu_seqlens=True and seq_idx=True"):
        make().check(Convolving(), loss=False)
    loader = make(seq_idx=True)
    assert "isolation" in loader.check(Convolving(), loss=False)
    batch = next(iter(loader))
    assert batch["seq_idx"].dtype == torch.int32
    assert torch.equal(batch["seq_idx"].flatten(), (batch["position_ids"].flatten() == 0).cumsum(0) - 1)


def test_ids_must_fit_the_embedding(tmp_path):
    with pytest.raises(OptionError, match=r"371 rows, but the model's has 300.*resize_token_embeddings\(371\)"):
        make().check(tiny(vocab_size=300))
    ready = make(data=write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [5, 999, 7]}]), tokenizer=None)
    with pytest.raises(OptionError, match="1,000 rows, but the model's has 384"):
        ready.check(tiny())
    larger = AutoTokenizer.from_pretrained(VECTORS / "tokenizer")
    larger.add_special_tokens({"additional_special_tokens": ["<turn>"]})
    chats = partial(make, "sft", DATA / "chats.json", tokenizer=larger)
    assert "ids" in chats().check(tiny(vocab_size=371)), "nothing writes that token"
    with pytest.raises(OptionError, match="372 rows"):
        chats(chat_template="<turn>" + larger.chat_template).check(tiny(vocab_size=371))


@pytest.mark.parametrize(("family", "limit"), [("gpt2", 64), ("opt", 64), ("roberta", 60)])
def test_seq_len_must_fit_learned_positions(family, limit):
    graph, settings = ("mlm", {"kind": AutoModelForMaskedLM}) if family == "roberta" else ("pretrain", {})
    model = tiny(family, max_position_embeddings=64, **settings)
    with pytest.raises(OptionError, match=f"seq_len={limit + 1}, but .* only {limit} positions"):
        make(graph, seq_len=limit + 1).check(model, loss=False)
    with make(graph, seq_len=limit) as loader:
        loader.check(model, loss=False)
        assert model(**next(iter(loader))).loss.isfinite()
    assert "positions" in make(seq_len=4096).check(tiny(max_position_embeddings=64)), "rotary ones have no end"


def test_the_loss_must_honour_the_count():
    with pytest.raises(OptionError, match="does not divide by num_items_in_batch"):
        make("mlm").check(tiny("bert", kind=AutoModelForMaskedLM))
    assert make("dpo", DATA / "pairs.json").check(tiny()) == ["ids", "positions"]
    assert make("sliced", DATA / "sliced_text.jsonl").check(tiny()) == ["ids"]


def test_nothing_is_disturbed():
    def draw(*_):
        return random.random(), np.random.rand(), torch.rand(1).item()

    def seed():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    model, loader = tiny().train(), make()
    model.model.layers[0].eval()
    model.register_forward_pre_hook(lambda *_: draw() and None)
    modes, first = [module.training for module in model.modules()], take(loader, 1)
    expected = seed() or draw()
    seed()
    loader.check(model)
    assert draw() == expected
    assert [module.training for module in model.modules()] == modes
    assert all(parameter.grad is None for parameter in model.parameters())
    assert first + take(loader, 2) == take(make(), 3)


def test_a_strict_forward_gets_a_remedy_and_then_passes():
    class Strict(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = tiny()

        def forward(self, input_ids, position_ids, labels=None, use_cache=None, num_items_in_batch=None):
            count = {"num_items_in_batch": num_items_in_batch}
            return self.inner(input_ids, None, position_ids, labels=labels, use_cache=use_cache, **count).to_tuple()

    for model in (Strict(), torch.compile(Strict(), backend="eager")):
        with pytest.raises(OptionError, match=r"^The model's forward does not take cu_seq_lens_k.*cu_seqlens=False"):
            make().check(model)
        assert make(cu_seqlens=False).check(model) == ["ids", "positions", "isolation", "loss"]


def test_an_embedding_is_found_inside_lora():
    lora = LoraConfig(r=2, target_modules=["embed_tokens", "q_proj"], task_type="CAUSAL_LM")
    assert "isolation" in make().check(get_peft_model(tiny(), lora))


def test_left_padding_needs_a_model_that_follows_position_ids():
    left = make("sft", DATA / "chats.json", padding_side="left")
    for model in (tiny("roberta", is_decoder=True), tiny("bart", decoder_layers=1, decoder_attention_heads=2)):
        with pytest.raises(OptionError, match="Padding on the left moves this model's learned positions"):
            left.check(model, loss=False)
    for family in ("gpt2", "opt", "llama"):
        assert "positions" in left.check(tiny(family))


def vision_model(family):
    eyes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = dict(SIZES)
    if family == "qwen2_vl":
        eyes = {"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": 32}
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = AutoConfig.for_model(family, text_config=text, vision_config=eyes, image_token_id=380)
    return AutoModelForImageTextToText.from_config(config)


def with_images(preprocess=lambda item: torch.ones(3, 4), before=3, **modality):
    chats = [
        {"prompt": f"{'<image>' * n} What?", "completion": "Stone", "images": ["a"] * n} for n in [0] * before + [1]
    ]
    vision = {"name": "vision", "token": "<image>", "data_key": "images", "token_width": 3, "preprocess": preprocess}
    return make("multimodal", chats, modalities=[vision | modality], shuffle=False)


@pytest.mark.parametrize("family", ["llava", "qwen2_vl"])
def test_a_stock_vision_model_would_train_without_the_images(family):
    model = vision_model(family)
    for loader in (with_images(token_id=380), with_images(None, 40, token_id=380)):
        with pytest.raises(OptionError, match="does not depend on 'vision'"):
            loader.check(model)
    for token_id in (None, 384):
        with pytest.raises(OptionError, match=f"the id {token_id or -1626} in an embedding of 384 rows.*token_id"):
            with_images(token_id=token_id).check(model)


class Filling(torch.nn.Module):
    """As a paper's own model, it takes the placeholders out itself. Its gate is shut at first."""

    def __init__(self, looks=True):
        super().__init__()
        self.inner, self.gate, self.looks = tiny(), torch.nn.Parameter(torch.zeros(())), looks

    def forward(self, input_ids, vision, **others):
        embedded = self.inner.get_input_embeddings()(input_ids.clamp(min=0))
        seen = sum(item.sum() for row in vision for item in row if self.looks)
        return self.inner(inputs_embeds=embedded + self.gate * seen * (input_ids < 0)[..., None], **others)


def test_a_model_that_reads_the_items_passes():
    loader = with_images()
    assert loader.check(Filling()) == ["ids", "side inputs"]
    assert loader.stats()["step"] == 0
    with pytest.raises(OptionError, match="does not depend on 'vision'"):
        loader.check(Filling(looks=False))


def test_a_stock_model_would_train_without_the_contexts():
    class Encoding(LlamaForCausalLM):
        def forward(self, encoder_input_ids=None, **others):
            return super().forward(**others)

    windows = partial(make, "context", seq_len=16, num_context=2, context_size=4)
    with pytest.raises(OptionError, match="does not depend on 'encoder_input_ids'"):
        windows().check(tiny())
    assert windows().check(Encoding(tiny().config)) == ["ids", "side inputs"]
    assert windows(placement="decoder").check(tiny()) == ["ids"]

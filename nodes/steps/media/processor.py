"""A transformers processor as the nodes use it. All that they know of a model's family comes from trying it."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import torch

from tokenloom.nodes.core.digests import digest
from tokenloom.nodes.steps.media.extras import load_pretrained
from tokenloom.nodes.steps.media.joining import Slices, join
from tokenloom.nodes.steps.media.medium import Clips, Images, Medium
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.media import BatchItem, Expansion
from tokenloom.schemas.options.multimodal import Modality

GRID = "image_grid_thw"
_PARTS = {"image_processor": Images, "feature_extractor": Clips}


class Frame(NamedTuple):
    """The special tokens that the template prints around a placeholder, if any."""

    opening: str
    closing: str


class Processor:
    """It refuses one whose own results it does not match on a few blank items. Threads may share it."""

    def __init__(self, given: Any, chat_template: str | None = None) -> None:
        self.made_from = given, chat_template
        is_named = isinstance(given, str | os.PathLike)
        self.loaded = load_pretrained(given, "AutoProcessor", "processor") if is_named else given
        """The transformers processor."""
        self._name = type(self.loaded).__name__
        kinds = [kind for part, kind in _PARTS.items() if getattr(self.loaded, part, None) is not None]
        if not (kinds and hasattr(self.loaded, "tokenizer")):
            raise OptionError(
                f"processor is a {self._name}, and not the processor of a model that reads images or audio. Pass what "
                "AutoProcessor gives for such a model or, for text alone, pass tokenizer."
            )
        self.tokenizer = copy(self.loaded.tokenizer)
        """With the processor's chat template, which may be another than its own."""
        self.tokenizer.chat_template = self.loaded.chat_template or self.tokenizer.chat_template
        if not (chat_template or self.tokenizer.chat_template):
            raise OptionError("The processor has no chat template. Pass chat_template, or a chat model's processor.")
        self.media: dict[str, Medium] = {}
        self.frames: dict[str, Frame] = {}
        self.prefix: list[int] = []
        """The ids that it puts before a rendered chat."""
        self.token_types: dict[str, dict[int, int]] = {}
        """By the batch's key, the type of each id that has another than 0."""
        self.keys: set[str] = set()
        """All that it adds to a batch."""
        self._by_line: dict[str, bool] = {}
        try:
            for kind in kinds:
                self._add(kind, chat_template)
        except OptionError:
            raise
        except Exception as error:  # It runs a model's own code on inputs that this may not expect.
            raise self._not_served(f"it fails on a blank item, with {error!r:.300}") from error
        if not self.media:
            raise OptionError("The chat template prints no placeholder for an image or clip. Use the processor's own.")

    def _add(self, kind: type[Medium], template: str | None) -> None:
        words = {"type": "text", "text": "a"}
        chats = ([{"role": "user", "content": parts}] for parts in ([part_for(kind.kind), words], [words]))
        text, bare = (self.tokenizer.apply_chat_template(one, chat_template=template, tokenize=False) for one in chats)
        if text == bare:
            return
        if not hasattr(self.loaded, "get_text_with_replacements"):
            raise OptionError('processor needs a later transformers. Run: pip install "transformers>=5.27.1"')
        medium = self.media[kind.kind] = kind(self.loaded)
        before, found, after = text.partition(medium.placeholder)
        if not found:
            raise OptionError(f"The chat template prints no {medium.placeholder} for an item. Use the processor's own.")
        new = [token for token in self.tokenizer.get_added_vocab() if token in text and token not in bare]
        self.frames[kind.kind] = Frame(next(filter(before.endswith, new), ""), next(filter(after.startswith, new), ""))
        self._learn_layout(medium, medium.learn())
        self._learn_text(medium, text)

    def _learn_layout(self, medium: Medium, made: list[tuple[dict[str, Any], Expansion]]) -> None:
        probes, expansions = zip(*made, strict=True)
        first, second, third = map(medium.blank, medium.probes)
        theirs, texts = medium.processed([[second, third], [], [first]])
        if list(map(medium.expansion_in, texts)) != [*expansions[1:], expansions[0]]:
            raise self._not_served("an item's tokens depend on the other items")
        for by_line in False, True:
            ours = join([probes[1:], [], probes[:1]], by_line)[0]
            if ours.keys() == theirs.keys() and all(map(_alike, ours.values(), map(theirs.get, ours))):
                self._by_line[medium.kind] = by_line
                self.keys |= ours.keys()
                return
        raise self._not_served("it joins the items of a batch in a way of its own")

    def _learn_text(self, medium: Medium, text: str) -> None:
        line, bos = [medium.blank(medium.smallest.size)], self.tokenizer.bos_token
        # The rule of the processor's own apply_chat_template.
        settings = {"add_special_tokens": False} if bos and text.startswith(bos) else {}
        theirs = medium.call(self.loaded, [text], [line], **settings)
        ids, expanded = (
            theirs["input_ids"][0].tolist(),
            text.replace(medium.placeholder, medium.processed([line])[1][0]),
        )
        own = self.tokenizer.encode(expanded, add_special_tokens=False)
        self.prefix = ids[: len(ids) - len(own)]
        if self.prefix + own != ids or own.count(medium.token_id) != sum(medium.smallest.expansion.runs):
            raise self._not_served("it does more to a chat's text than to expand the placeholders")
        for name in theirs.keys() - {"input_ids", "attention_mask", *self.keys.difference(self.token_types)}:
            values = theirs[name].flatten().tolist()
            kind = values[ids.index(medium.token_id)] if len(values) == len(ids) else None
            if kind is None or values != [kind * (one == medium.token_id) for one in ids]:
                raise self._not_served(f"its {name} depends on more than which tokens are an item's")
            self.token_types.setdefault(name, {})[medium.token_id] = kind
            self.keys.add(name)

    def _not_served(self, why: str) -> OptionError:
        return OptionError(f"{self._name} is not served: {why}. Use graphs.multimodal, with a step of your own.")

    @property
    def fingerprint(self) -> str:
        """Of the tokens that it gives to items. Like any `preprocess`, what it does to their values is left out."""
        return digest(json.dumps([self.prefix, [medium.fingerprint for medium in self.media.values()]], default=str))

    @property
    def has_grids(self) -> bool:
        """Whether the model has rotary positions along an image's height and width, as since Qwen2-VL."""
        return GRID in self.keys

    @property
    def has_blocks(self) -> bool:
        """Whether the model may let an item's tokens all attend to each other, as Gemma 3 does."""
        return not self.has_grids and any(any(types.values()) for types in self.token_types.values())

    @property
    def modalities(self) -> tuple[Modality, ...]:
        return tuple(
            Modality(
                name=kind,
                token=medium.token,
                token_id=medium.token_id,
                data_key=f"{kind}s",
                token_width=lambda item: sum(item.expansion.runs),
                preprocess=medium.loaded,
            )
            for kind, medium in self.media.items()
        )

    @property
    def markers(self) -> dict[str, re.Pattern[str]]:
        """By kind, what stands for an item inside a text. The line break is a part of LLaVA's way to write one."""
        found = {}
        for kind, medium in self.media.items():
            opening, closing = map(re.escape, self.frames[kind])
            marker = f"(?:<{kind}>|(?:{opening})?{re.escape(medium.placeholder)}(?:{closing})?)"
            marker = f"(?:{marker}|<img>[^<>]+\\.\\w+</img>)" if kind == "image" else marker  # The first Qwen-VL's.
            found[kind] = re.compile(f"\n{marker}\\Z|{marker}\n?")
        return found

    def inputs(self, ids: torch.Tensor, lines: Sequence[Sequence[BatchItem]]) -> tuple[dict[str, Any], list[Slices]]:
        """All that the model takes for the items of these lines, and where each lies in that."""
        inputs: dict[str, Any] = {}
        for name, types in self.token_types.items():
            inputs[name] = sum((ids == token) * kind for token, kind in types.items())
        slices = {}
        for kind, by_line in self._by_line.items():
            tensors, own = join([[item.tensors for item in line if item.kind == kind] for line in lines], by_line)
            inputs, slices[kind] = inputs | tensors, iter(own)
        return inputs, [next(slices[item.kind]) for line in lines for item in line]


def part_for(kind: str) -> dict[str, Any]:
    """What a template sees of an item. Some look at the type, and some for the key."""
    return {"type": kind, kind: ""}


def with_tensors(item: BatchItem, batch: Mapping[str, Any]) -> BatchItem:
    """An item of that batch's `info`, ready to be joined anew."""
    return item._replace(tensors={name: batch[name][place] for name, place in item.slices.items()})


def _alike(ours: torch.Tensor, theirs: Any) -> bool:
    return ours.shape == theirs.shape and ours.dtype == theirs.dtype and torch.allclose(ours, theirs, atol=1e-4)

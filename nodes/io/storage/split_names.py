"""What names say of splits, by the rules of `datasets`."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from tokenloom.schemas.errors import OptionError, printable

TRAIN, VALIDATION = "train", "validation"
ALL = "all"
SPLIT_FIELDS = ("split", "Split", "SPLIT")
WORDS_OF = {
    TRAIN: ("train", "training"),
    VALIDATION: ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_BETWEEN_WORDS = re.compile(r"[-._ 0-9/]|\b[Ss]plit=")
_ANY_WORD = re.compile("|".join(word for words in WORDS_OF.values() for word in words))
_SHARD = re.compile(r"data/([^/]+)-[0-9]{5}-of-[0-9]{5}[^/]*\.[^/]*")
_SPLIT_NAME = re.compile(r"\w+(\.\w+)*")
_MOST_LISTED = 40
_JOINED_WORDS = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[a-z])(?=(data)?set|data|split|mini)")
_HELD_OUT = re.compile(r"h[oe]ld[-_ ]?out")
_KIND_OF = {word: split for split, words in WORDS_OF.items() for word in words}
# Beside a "test", an "eval" is the validation set.
_KIND_OF |= {"eval": "eval", "evaluation": "eval"}
_KIND_OF |= dict.fromkeys(("development", "validate", "minival"), "validation")
_KIND_OF |= dict.fromkeys(("devtest", "testdev", "testa", "testb"), "test")
_OF_A_SPLIT = {"seen", "unseen", "ood", "iid", "id", "public", "private", "hard", "easy", "matched", "mismatched"}
_FILLERS = {"", "set", "data", "dataset", "split"}


def splits_by_name(paths: Collection[str]) -> dict[str, list[str]]:
    """The relative paths by split, by the first rule that finds any: a shard's name, a folder's, a file's.

    It is empty if no name tells of a split. A path may be in none, or in several.
    """
    shards = [(found[1], path) for path in paths if (found := _SHARD.fullmatch(path))]
    if shards and all(_SPLIT_NAME.fullmatch(split) for split, _ in shards):
        return _grouped(shards)
    paths = list(filter(_ANY_WORD.search, paths))
    by_folder = _grouped((split, path) for path in paths for split in splits_named_in(path.rpartition("/")[0]))
    return by_folder or _grouped((split, path) for path in paths for split in splits_named_in(path.split("/")[-1]))


def splits_named_in(name: str) -> list[str]:
    words = set(_BETWEEN_WORDS.split(name))
    return [split for split, own in WORDS_OF.items() if not words.isdisjoint(own)]


def loosened(name: str) -> str:
    """Spelt so that the rules find the split in such as "Test", "testset" or "held_out"."""
    return _HELD_OUT.sub("test", _JOINED_WORDS.sub("_", name).lower())


@lru_cache(maxsize=1024)
def _kinds_of(name: str) -> frozenset[str]:
    """Of a field's value or a key. One in several words, such as "unit test writing", is a topic."""
    words = set(re.split(r"[^a-z]", loosened(name[:80]))) - _FILLERS
    is_prose = " " in name and len(words - _OF_A_SPLIT) > 1
    return frozenset(() if is_prose else (_KIND_OF[word] for word in words if word in _KIND_OF))


def is_training(name: str) -> bool:
    return TRAIN in _kinds_of(name)


def is_held_out(name: str) -> bool:
    return bool(_kinds_of(name)) and not is_training(name)


def is_of(name: str, wanted: str) -> bool:
    """Whether the name is one of that split. "Val" and "dev_1" are of "validation", but "a_test" is not of "b_test"."""
    if name.lower() == wanted.lower():
        return True
    is_plain = name.lower() in _KIND_OF or wanted.lower() in _KIND_OF
    return is_plain and is_training(name) == is_training(wanted) and bool(_kinds_of(name) & _kinds_of(wanted))


def chosen_splits(splits: Collection[str], wanted: str, owner: str, advice: str = "") -> list[str]:
    """The split of that name, or all. For "train", also the only one that is plainly for it, such as "train_sft"."""
    if wanted in splits:
        return [wanted]
    if wanted == ALL:
        return list(splits)
    if wanted == TRAIN:
        plain = ([TRAIN],) if len(splits) > 1 else ([TRAIN], [])
        if len(fitting := [split for split in splits if splits_named_in(split.lower()) in plain]) == 1:
            return fitting
    choices = f"Pass dataset_split, one of {listed(splits)}. {advice}".rstrip()
    raise OptionError(f'{owner} has no split {wanted!r}. {choices} "{ALL}" reads them all.')


def listed(names: Collection[str]) -> str:
    """For a message."""
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return printable(", ".join(map(repr, list(names)[:_MOST_LISTED]))) + more


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for split, path in pairs:
        splits.setdefault(split, []).append(path)
    return splits

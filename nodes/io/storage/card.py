"""A dataset's card: the YAML at the top of its README, which may name configs and the files of their splits."""

import posixpath
import re
from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any

import msgspec
import yaml
from fsspec.utils import glob_translate

from tokenloom.nodes.io.storage.ranges import read_range
from tokenloom.nodes.io.storage.split_names import TRAIN, listed
from tokenloom.schemas.errors import OptionError, printable
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.common import MIB, ReadOptions

CARD_NAMES = (".huggingface.yaml", "README.md")
"""The first that has configs holds."""
_LONGEST_CARD = 16 * MIB
_FRONT_MATTER = re.compile(r"\s*---[ \t]*[\r\n](.*?)[\r\n]---", re.DOTALL)
_CHANGE_THE_RECORDS: dict[str, tuple[Any, ...]] = {
    "header": ("infer", 0),
    "encoding": ("utf-8", "utf8", "UTF-8", "utf-8-sig"),
    "quotechar": ('"',),
    "quoting": (0, 1),
    "doublequote": (True,),
    "lineterminator": ("\n",),
    "skipinitialspace": (False,),
    "keep_linebreaks": (False,),
    "skiprows": (0,),
    "skipfooter": (0,),
    **dict.fromkeys(("names", "column_names", "usecols", "nrows", "escapechar", "comment", "dialect"), ()),
    **dict.fromkeys(("columns", "filters"), ()),
}
"""The settings of `datasets` that we don't follow, each with the values at which it reads as we do."""


class _SplitFiles(msgspec.Struct):
    split: str | int
    path: str | list[str]


class Config(msgspec.Struct):
    config_name: str | int | float
    data_files: str | list[str | _SplitFiles] | None = None
    data_dir: str | None = None
    default: bool | None = None
    others: dict[str, Any] = {}
    """Its further settings, such as a CSV's separator."""

    @property
    def name(self) -> str:
        return str(self.config_name)

    @property
    def folder(self) -> str:
        """What the paths of its files start with."""
        return f"{posixpath.normpath(self.data_dir or '.')}/".removeprefix("./")

    @property
    def patterns(self) -> dict[str, list[str]]:
        """By split. Empty if it leaves the splits to the files' names."""
        patterns: dict[str, list[str]] = {}
        for entry in [self.data_files] if isinstance(self.data_files, str) else self.data_files or ():
            split, paths = (TRAIN, entry) if isinstance(entry, str) else (str(entry.split), entry.path)
            for path in [paths] if isinstance(paths, str) else paths:
                patterns.setdefault(split, []).append(posixpath.normpath(self.folder + path))
        return patterns

    @property
    def reach(self) -> list[str]:
        """Patterns for all the files that may be its own."""
        return list(chain(*self.patterns.values())) or [f"{self.folder}**"]


def configs_in(card: DataFile, options: ReadOptions) -> list[Config]:
    text = read_range(card, 0, _LONGEST_CARD, options).decode("utf-8-sig", errors="replace")
    if card.path.endswith(".md"):
        text = found[1] if (found := _FRONT_MATTER.match(text)) else ""
    if "configs" not in text:
        return []
    try:
        about = yaml.safe_load(text)
        entries = msgspec.convert(
            about.get("configs") if isinstance(about, dict) else None, list[dict[str, Any]] | None
        )
        return [_config(entry) for entry in entries or ()]
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = printable(" ".join(str(error).split()))
        raise OptionError(f"The configs in {card.url} cannot be read ({cause:.200}). Mend the card.") from None


def _config(entry: Mapping[str, Any]) -> Config:
    others = {
        name: value for name, value in entry.items() if name not in Config.__struct_fields__ and value is not None
    }
    config = msgspec.convert({**entry, "others": others}, Config)
    for pattern in (pattern for patterns in config.patterns.values() for pattern in patterns):
        glob_translate(pattern)  # It refuses a ** that is part of a name.
    return config


def chosen_config(configs: list[Config], wanted: str | None, owner: str) -> Config:
    if wanted is None:
        fitting = [one for one in configs if len(configs) == 1 or one.default or one.name == "default"]
    else:
        fitting = [one for one in configs if one.name == wanted]
    if len(fitting) != 1:
        problem = "has no one default config" if wanted is None else f"has no config {wanted!r}"
        raise OptionError(f"{owner} {problem}. Pass dataset_config, one of {listed([one.name for one in configs])}.")
    return fitting[0]


def follow(config: Config, files: list[DataFile], options: ReadOptions, owner: str) -> None:
    """Notes on the files what the config says of reading them, and refuses what cannot be followed."""
    settings, about = config.others, f"The card of {owner} sets"
    separator = settings.get("delimiter", settings.get("sep"))
    unfollowed = [
        name for name, usual in _CHANGE_THE_RECORDS.items() if name in settings and settings[name] not in usual
    ]
    if separator is not None and len(str(separator)) != 1:
        unfollowed.append("sep")
    if unfollowed:
        raise OptionError(
            f"{about} {listed(unfollowed)}, which is not followed. Pass the result of datasets.load_dataset or, to "
            "read the files as they are, a pattern for them."
        )
    unit = {"document": "file"}.get(str(settings.get("sample_by")), settings.get("sample_by"))
    if unit and options.text_unit == "line" != unit and any(file.format == "text" for file in files):
        raise OptionError(
            printable(f'{about} sample_by. Pass text_unit="{unit}" or, to read them by lines, a pattern for its files.')
        )
    key = settings.get("field")
    for file in files:
        file.records_key, file.separator = (None if one is None else str(one) for one in (key, separator))


def matching(pattern: str, paths: Collection[str]) -> list[str]:
    """A card's patterns are fsspec's, and match files alone."""
    return [pattern] if pattern in paths else list(filter(re.compile(glob_translate(pattern)).match, paths))

"""Refusing a choice of files that is as likely a slip as meant."""

import posixpath
from collections import Counter
from collections.abc import Collection

from tokenloom.nodes.io.storage.names import format_of
from tokenloom.nodes.io.storage.split_names import ALL, TRAIN, listed, loosened, splits_by_name
from tokenloom.schemas.errors import OptionError, printable
from tokenloom.schemas.files import DataFile


def refuse_copies(files: list[DataFile], named: Collection[DataFile], reads_all: bool) -> None:
    """Patterns may overlap, `zstd -d` leaves the archive beside what it wrote, and a set may come in two formats.

    `named` are those that the user wrote out one by one.
    """
    files = [file for file in files if file.size]
    stems = list(map(_stem_of, files))
    alike: dict[str, list[DataFile]] = {stem: [] for stem, times in Counter(stems).items() if times > 1}
    for stem, file in zip(stems, files, strict=True):
        if stem in alike:
            alike[stem].append(file)
    for copies in alike.values():
        urls, are_named = [printable(file.url) for file in copies], all(file in named for file in copies)
        if (twice := [url for url in urls if urls.count(url) > 1]) and not (are_named and reads_all):
            raise OptionError(
                f"{twice[0]} is listed twice. List it once. To read it twice, pass repeats=2, in a mix for its own "
                "source."
            )
        if not are_named:
            raise OptionError(
                f"{urls[0]} and {urls[1]} seem to hold the same records. Pass a pattern that matches one of them or, "
                "to read both, a list of the files."
            )


def _stem_of(file: DataFile) -> str:
    plain = file.url.rpartition(".")[0] if file.compression else file.url
    stem, _, suffix = plain.rpartition(".")
    return stem if format_of(suffix.lower()) else plain


def refuse_text_among_others(url: str, files: list[DataFile]) -> None:
    """Any text is a valid record, so a list of checksums or URLs would pass for data without a fault."""
    texts, others = (
        [file for file in files if file.size and (file.format == "text") == kind] for kind in (True, False)
    )
    if texts and others:
        text, other = (".".join(own[0].path.split(".")[-2 if own[0].compression else -1 :]) for own in (texts, others))
        raise OptionError(
            printable(
                f"In {url}, {texts[0].url} may be data, or notes on the other files. Pass a pattern for those alone, "
                f'such as "**/*.{other}" below the folder, or for both, "**/*.{{{other},{text}}}".'
            )
        )


def refuse_several_splits(url: str, files: list[DataFile], are_chosen: bool = False) -> None:
    """For what a wildcard matched, and what the rules for a folder let through, such as Test.csv or testset.csv."""
    paths = [(file.folder or file.path).strip("/") for file in files]
    common = posixpath.commonpath(list({path.rpartition("/")[0] for path in paths}))
    names = {loosened(path[len(common) :].lstrip("/")): file for path, file in zip(paths, files, strict=True)}
    splits = splits_by_name(sorted(names))
    if in_none := set(names).difference(*splits.values()):
        splits.setdefault(TRAIN, sorted(in_none))  # What has no such name is taken for training.
    if len(splits) > 1:
        example = next(names[own[0]].url for split, own in splits.items() if split != TRAIN)
        whole = f'their folder as "{posixpath.basename(common)}/**"' if are_chosen else f'dataset_split="{ALL}"'
        raise OptionError(
            printable(
                f"By their names, the files of {url} are of the splits {listed(splits)}, such as {example}. Pass a "
                f"pattern that matches those of one split or, to read them all, {whole}."
            )
        )

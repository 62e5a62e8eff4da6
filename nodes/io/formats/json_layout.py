"""Where the records are in a file that is one JSON object: it is one, it has them by id, or they lie under a key."""

import re
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from tokenloom.nodes.core.ledger import log
from tokenloom.nodes.io.formats.json_members import JsonText, Member, Span
from tokenloom.nodes.io.storage.split_names import ALL, WORDS_OF, chosen_splits, is_held_out, is_of, is_training, listed
from tokenloom.schemas.errors import FileError, OptionError, printable
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.reading import Reading

_MOST_MEMBERS, _IDS_TRIED, _DEEPEST = 256, 16, 3
_CHATS = {"messages", "conversations", "conversation", "contents", "interactions", "dialogs", "segments"}
_NO_IDS = _CHATS | {"text", "input_ids", "prompt", "chosen", "rejected", "data"}
_CONTENT = _CHATS | {"text", "input_ids", "token_ids", "chosen", "rejected", "completion", "output", "response"}
_CONTENT |= {"answer", "solution", "target", "summary"}
_CONTEXT = {"system", "prompt", "instruction", "question", "query", "problem", "input", "tools"}
_OF_A_MESSAGE = {"role", "from", "speaker"}
_HOLDS_RECORDS = {"data", "dataset", "instances", "examples", "samples", "records", "rows", "items", "entries"}
_A_WORD = re.compile(r"[^\W\d]{3,}([- ][^\W\d]+)*|(part|shard|chunk|batch|fold)[-_ ]?\d+")


class Layout(NamedTuple):
    spans: tuple[Span, ...] | None
    """The arrays and objects whose members are the records. None if the object itself is the record."""
    keys: tuple[str, ...]
    """The keys that they lie under."""
    split: str | None
    """The one of those that was chosen as a split."""


def layout_of(file: DataFile, reading: Reading) -> Layout:
    return file.learn(_layout_of, reading)


def chosen_as(file: DataFile) -> str | None:
    """The split that the file, or the key of its records, was chosen as. It reads nothing."""
    layout = file.learnt(_layout_of)
    return file.split if layout is None or layout.split is None else layout.split


def _layout_of(file: DataFile, reading: Reading) -> Layout:
    finder = _Finder(file, reading)
    spans = finder.spans_in(None, 1)
    return Layout(None if spans is None else tuple(spans), finder.keys, finder.split)


class _Finder:
    def __init__(self, file: DataFile, reading: Reading) -> None:
        self._file, self._reading, self._options = file, reading, reading.options
        columns = getattr(reading.options, "columns", None) or {}
        self._needed = {*(reading.fields or ())}.difference(reading.optional)
        self._needed |= {name.partition(".")[0] for name in columns.values()}
        self._fault: FileError | None = None
        self.keys: tuple[str, ...] = ()
        self.split: str | None = None

    def spans_in(self, inside: Span | None, depth: int) -> list[Span] | None:
        text, members = JsonText(self._file, self._reading), []
        span = inside or text.span
        if not span.is_object:
            return [span]
        try:
            for member in islice(text.outline(span), _MOST_MEMBERS):
                members.append(member)
        except FileError as error:  # Unless it hides a key, the reader meets it after the records before it.
            self._fault = error
        if len(members) < _MOST_MEMBERS and depth < _DEEPEST and (spans := self._under_keys(members, depth)):
            if self._fault:
                raise self._fault
            return spans
        first = members[:_IDS_TRIED]
        fields = _NO_IDS | self._needed
        if any(member.key in (fields if member.span else fields | _CONTENT) for member in first):
            return None
        return [span] if 2 * sum(member.fields is not None for member in first) >= len(first) else None

    def _under_keys(self, members: list[Member], depth: int) -> list[Span] | None:
        nested = {member.key: member for member in members if member.span}
        if depth == 1 and (key := self._file.records_key):
            if key not in nested:
                raise self._refusal(f"the card says that the records are under {key!r}", "Mend the card.")
            return self._spans(nested, [key], depth)
        others = {member.key for member in members if not self._holds_whole_records(member)}
        is_record, wanted = bool(others & (_CONTENT | self._needed)), self._options.dataset_split
        found = [key for key, member in nested.items() if self._may_hold_records(member, depth)]
        splits = [key for key in nested if is_training(key) or is_held_out(key)]
        if _are_splits(nested, splits, is_record):
            return self._spans(nested, self._chosen([key for key in nested if key in {*splits, *found}]), depth)
        if wanted in nested and _is_list_of_records(nested[wanted]):
            self.split = wanted
            return self._spans(nested, [wanted], depth)
        is_plain = any(key.lower() in _HOLDS_RECORDS or key not in others for key in found)
        # One id among many may be a word by chance.
        by_id = 2 * sum(_A_WORD.fullmatch(key) is None for key in nested) > len(nested)
        if is_record or not found or (by_id and not is_plain):
            return None
        choose = f'Pass a key as dataset_split, or "{ALL}", to read each of its items as a record.'
        if found[1:] and wanted != ALL:
            problem = f"the lists under {listed(found)} may hold records, or be one chat each"
            raise self._refusal(problem, f'{choose} For chats, write each list as {{"messages": [...]}}.')
        if (shared := sorted(others.difference(found) & _CONTEXT)) and wanted != ALL:
            problem = f"the object may be one record, or have records under {listed(found)} that share {listed(shared)}"
            raise self._refusal(problem, f"{choose} The rest is then left out. Put one record in [ and ], in a .json.")
        return self._spans(nested, found, depth)

    def _chosen(self, splits: list[str]) -> list[str]:
        file, wanted = self._file, self._options.dataset_split
        alike = [split for split in splits if is_of(split, wanted)]
        if wanted not in splits and (len(alike) == 1 or ((self.split or file.split) and len(splits) == 1)):
            chosen = alike or splits
        else:
            chosen = chosen_splits(splits, wanted, printable(file.url))
        self.split = chosen[0]
        if others := [split for split in splits if split not in chosen]:
            told = printable(file.url), listed(chosen), listed(others)
            log.warning("Of %s, reading %s. Left out: %s. dataset_split chooses.", *told)
        return chosen

    def _spans(self, nested: dict[str, Member], keys: Collection[str], depth: int) -> list[Span]:
        spans = []
        self.keys = self.keys or tuple(keys)
        for span in filter(None, (nested[key].span for key in keys)):
            if (inner := self.spans_in(span, depth + 1)) is None:
                problem = f"the object under {listed(keys)} is neither a list of records nor has them by id"
                raise self._refusal(problem, "Write it as a list of objects, one for each record.")
            spans += inner
        return spans

    def _may_hold_records(self, member: Member, depth: int) -> bool:
        is_usual = member.key.lower() in _HOLDS_RECORDS
        if is_usual and member.span and member.span.is_object:
            with suppress(FileError):
                return self.spans_in(member.span, depth + 1) is not None
        if is_usual or self._holds_whole_records(member):
            return member.is_empty or _is_list_of_records(member)
        # A transform may be written for the whole object.
        is_content = not (_CONTENT | _CONTEXT).isdisjoint(member.fields or ())
        return _is_list_of_records(member) and is_content and not getattr(self._options, "transform", None)

    def _holds_whole_records(self, member: Member) -> bool:
        """Items that cannot be the turns of one chat."""
        return _is_list_of_records(member) and not (_CHATS | self._needed).isdisjoint(member.fields or ())

    def _refusal(self, problem: str, remedy: str) -> OptionError:
        return OptionError(printable(f"In {self._file.url}, {problem}. {remedy}"))


def _are_splits(nested: dict[str, Member], splits: list[str], is_record: bool) -> bool:
    """An id may be "test_17", and a record of code may have a field "test"."""
    are_few = sum(map(is_training, splits)) == 1 and len(splits) <= len(WORDS_OF)
    named = [key for key in splits if not re.search(r"\d", key) or (are_few and _is_list_of_records(nested[key]))]
    lists = [key for key in named if _is_list_of_records(nested[key])]
    return any(map(is_training, lists)) or (not is_record and (bool(lists) or 0 < len(named) == len(nested)))


def _is_list_of_records(member: Member) -> bool:
    """And not of messages."""
    is_list = member.span is not None and not member.span.is_object
    return (
        is_list
        and member.fields is not None
        and (_OF_A_MESSAGE.isdisjoint(member.fields) or bool(_CHATS & member.fields))
    )

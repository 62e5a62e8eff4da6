"""Which id divides a flat token file into documents, by a look at its start."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenloom.nodes.io.formats.token_header import GPT2_EOS, Header, header_of
from tokenloom.nodes.io.read.content import head_of
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.reading import Reading

_LOOKS = (1 << 13, 1 << 17, 1 << 21)
"""The ids that are looked at, until they tell. Few documents are longer than the last."""
_SURE, _LONG_DOCUMENT = 4, 1 << 16


class Delimiter(NamedTuple):
    id: int
    leads: bool
    """Whether it starts each document, and does not end it."""


def delimiter_of(file: DataFile, reading: Reading) -> Delimiter | None:
    """None for a file that is read in records of one length."""
    header = header_of(file, reading.options)
    has_use_for_header = reading.eos_id is not None or reading.geometry.cuts_by_token_header
    if header.row_length is not None or (reading.eos_id is None and not (header.first_id and has_use_for_header)):
        return None
    if reading.eos_id is not None and reading.eos_id > np.iinfo(header.dtype).max:
        problem = f"ids of {header.dtype} cannot hold the EOS id {reading.eos_id}"
        raise OptionError(f"{file.url}: {problem}. Pass the tokenizer that made the file, and its token_dtype.")
    return file.learn(_look, reading)


def is_cut_by_length(file: DataFile, reading: Reading) -> bool:
    """Without an EOS it counts as such whatever its header says, so that its holdout stays what it is."""
    return reading.eos_id is None or not (header_of(file, reading.options).row_length or delimiter_of(file, reading))


def _look(file: DataFile, reading: Reading) -> Delimiter | None:
    header = header_of(file, reading.options)
    boundaries, width = reading.boundaries, header.dtype.itemsize
    for wanted in _LOOKS:
        data = head_of(file, reading.options, header.size + wanted * width)[0][header.size :]
        ids = np.frombuffer(data, header.dtype, len(data) // width)
        is_last = len(ids) < wanted or wanted == _LOOKS[-1]
        if found := _among(ids, header, reading, 1 if is_last else _SURE):
            return found
        if is_last:
            break
    if reading.eos_id is None:
        return None
    if boundaries.are_added and len(ids) <= _LONG_DOCUMENT:
        return Delimiter(reading.eos_id, leads=False)  # The file is one document, which is yet to get its ends.
    problem = f"{file.url}: the EOS id {reading.eos_id} is not among the first {len(ids):,} ids"
    others = Counter(ids[np.isin(ids, boundaries.special)].tolist()).most_common(1)
    for other in (other for other, times in others if times > 1 and len(ids) > reading.record_tokens):
        remedy = f"If it ends the documents, pass eos_id={other}. To read whole rows, leave the tokenizer out."
        raise OptionError(f"{problem}, but the special id {other} is. {remedy}")
    if boundaries.are_added:
        remedy = "Pass the eos_id that ends them, or leave out add_bos and add_eos to read whole rows."
        raise OptionError(f"{problem}, so there are no documents to add to. {remedy}")
    return None


def _among(ids: NDArray[Any], header: Header, reading: Reading, enough: int) -> Delimiter | None:
    ends = 0 if reading.eos_id is None else np.count_nonzero(ids == reading.eos_id)
    if header.first_id is not None:
        # Others write llm.c's header too, and in their vocabularies its id may be a rare word.
        found = np.count_nonzero(ids == header.first_id)
        if found and (ids[0] == header.first_id or found >= max(enough, len(ids) // _LONG_DOCUMENT)):
            # GPT-2's id is its EOS. At a document's start it would have no loss, and no model would learn to stop.
            leads = header.first_id != GPT2_EOS
            if found > _SURE * ends or (leads and header.first_id == reading.eos_id):
                return Delimiter(header.first_id, leads)
    bos_id = reading.boundaries.bos_id
    if bos_id is not None and np.count_nonzero(ids[1:] == bos_id) >= max(enough, _SURE * ends + 1):
        return Delimiter(bos_id, leads=True)
    return Delimiter(reading.eos_id, leads=False) if ends and reading.eos_id is not None else None

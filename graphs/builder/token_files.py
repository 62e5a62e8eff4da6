"""Whether `token_dtype` fits the flat token files, as far as the first and last of each kind tell."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from tokenloom.nodes.io.formats.token_header import Header, header_of
from tokenloom.nodes.io.sources.source import Source
from tokenloom.schemas.errors import FileError, IdleOptionError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.common import Options


def check_token_types(shared: Options, sources: Collection[Source[Options]]) -> None:
    """A header wins over a `token_dtype` that is there for other files, which have none."""
    headers = {source.name: dict(_some_headers(source)) for source in sources}
    bare = {source.name for source in sources if not all(header.size for header in headers[source.name].values())}
    for source in sources:
        given = source.options.token_dtype
        if given is None or source.name in bare or (bare and given == shared.token_dtype):
            continue
        for file, header in headers[source.name].items():
            if header.dtype.name != given:
                problem = f'{file.url}: its header says that its ids are {header.dtype.name}, and token_dtype "{given}"'
                raise IdleOptionError(f"{problem}. Leave token_dtype out, or write the file again.")


def _some_headers(source: Source[Options]) -> Iterator[tuple[DataFile, Header]]:
    for kind in ("bin", "npy") if source.options.token_dtype else ("bin",):
        files = [file for file in source.files if file.format == kind and file.size and not file.left_out]
        for file in files[:1] + files[1:][-1:]:
            with suppress(FileError):  # It is raised when the file is read.
                yield file, header_of(file, source.options)

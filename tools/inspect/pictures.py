"""How a batch's images and clips are shown."""

import io
from base64 import b64encode
from collections.abc import Mapping
from typing import Any

from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.steps.media.files import name_of, reading_from
from tokenloom.nodes.steps.media.images import decoded_image
from tokenloom.nodes.steps.media.root import Roots
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.media import BatchItem

_BOX = 320, 200


def described(item: BatchItem, file: DataFile, sources: Mapping[str, Source[Any]], picture: bool) -> tuple[str, str]:
    """Words and, if asked, a data URL. That is encoded anew, so that none of a file's own bytes reach a browser."""
    if item.source is None:
        return f"a blank in place of a bad {item.kind}", ""
    words = f"{item.kind}: {name_of(item.source)}"
    if not (picture and item.kind == "image"):
        return words, ""
    with reading_from(Roots(sources, None).of(file)):
        image = decoded_image(item.source, on_white=True)
    image.thumbnail(_BOX)
    image.info.clear()
    image.save(stream := io.BytesIO(), "JPEG", quality=85)
    return words, f"data:image/jpeg;base64,{b64encode(stream.getvalue()).decode()}"

"""Small copies of a batch's images, for the page."""

import io
from base64 import b64encode
from typing import Any

from tokenloom.nodes.steps.media.files import reading_from
from tokenloom.nodes.steps.media.images import decoded_image
from tokenloom.nodes.steps.media.root import Root

_BOX = 320, 200


def picture_of(item: Any, root: Root) -> str:
    """As a data URL. It is encoded anew, so that none of the file's own bytes reach a browser."""
    with reading_from(root):
        image = decoded_image(item, on_white=True)
    image.thumbnail(_BOX)
    image.info.clear()
    image.save(stream := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{b64encode(stream.getvalue()).decode()}"

"""What `tokenloom prepare` leaves beside its output for a loader to check."""

import json
import warnings
from collections.abc import Iterable
from pathlib import Path

from tokenloom.nodes.storage.ranges import is_local
from tokenloom.nodes.tokens.encoder import Encoder
from tokenloom.schemas.files import MANIFEST, DataFile


def warn_of_another_tokenizer(files: Iterable[DataFile], encoder: Encoder) -> None:
    """Ids fit any vocabulary that is large enough. It is no error, since tokens may have been added since."""
    folders = {Path(file.path).parent for file in files if file.format in ("megatron", "arrow") and is_local(file)}
    # A mix has one manifest above its sources' folders.
    for folder in sorted(folders | {folder.parent for folder in folders}):
        manifest = folder / MANIFEST
        if manifest.is_file() and json.loads(manifest.read_bytes())["plan"]["tokenizer"] not in (
            None,
            encoder.fingerprint,
        ):
            warnings.warn(f"{folder} was prepared with another tokenizer than this loader's.", stacklevel=4)

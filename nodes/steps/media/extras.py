"""The packages and pretrained processors that only some users need."""

import os
from importlib import import_module
from typing import Any

from tokenloom.schemas.errors import OptionError


def require(extra: str, *modules: str) -> None:
    for module in modules:
        try:
            import_module(module)
        except ImportError as error:
            raise OptionError(f'Decoding {extra} needs {module}. Run: pip install "tokenloom[{extra}]"') from error


def load_processor(processor: Any, auto_class: str, part: str) -> Any:
    """From a hub name or folder, through that class of transformers. Of a processor with a tokenizer, that part."""
    if isinstance(processor, str | os.PathLike):
        return load_pretrained(processor, auto_class, part.replace("_", " "))
    if processor is not None and not callable(processor):
        raise OptionError(f"processor is a {type(processor).__name__}. Pass a hub name, a folder or a loaded one.")
    return getattr(processor, part, processor)


def load_pretrained(name: str | os.PathLike[str], auto_class: str, what: str) -> Any:
    name = os.fspath(name)
    try:
        return getattr(import_module("transformers"), auto_class).from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        remedy = "Pass a hub name, a folder written by save_pretrained, or a loaded one."
        raise OptionError(f"Cannot load the {what} {name!r}: {cause}. {remedy}") from error

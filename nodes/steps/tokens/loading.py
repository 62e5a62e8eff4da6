"""Loading the tokenizer that the user names."""

import os
from pathlib import Path
from typing import Any

from tokenloom.schemas.errors import OptionError

_FROM_SENTENCEPIECE = (
    "it is a SentencePiece model with no tokenizer.json. To make one, run `pip install sentencepiece protobuf`, and "
    "then transformers.LlamaTokenizer.from_pretrained(folder).save_pretrained(folder) on a folder that holds it as "
    "tokenizer.model. For a Unigram model, name it spiece.model and use T5Tokenizer. Then pass that folder."
)


def load_tokenizer(tokenizer: Any) -> Any:
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _named(os.fspath(tokenizer))
    if hasattr(tokenizer, "tokenizer") and hasattr(tokenizer, "apply_chat_template"):
        raise OptionError(f"tokenizer is a {type(tokenizer).__name__}. Pass it as processor, or pass its .tokenizer.")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise OptionError(
            f"tokenizer is a {type(tokenizer).__name__}. Pass a hub name, a folder, or a transformers tokenizer that "
            "is backed by the tokenizers library, as AutoTokenizer gives."
        )
    if _lacks_its_vocabulary(tokenizer):
        raise OptionError(
            f"{tokenizer.name_or_path} holds no vocabulary, so its tokenizer has special tokens alone. Pass the "
            "model's hub name, or a folder that the tokenizer's save_pretrained has written to."
        )
    return tokenizer


def _named(name: str) -> Any:
    from transformers import AutoTokenizer  # Slow to import, and graphs over ready ids can do without.

    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        if _is_bare_sentencepiece(Path(name)):
            raise OptionError(f"Cannot load the tokenizer {name!r}: {_FROM_SENTENCEPIECE}") from error
        cause = str(error).strip().partition("\n")[0]
        raise OptionError(
            f"Cannot load the tokenizer {name!r}: {cause.rstrip('.')}. Pass a hub name, such as "
            '"openai-community/gpt2", or a folder written by save_pretrained.'
        ) from error


def _lacks_its_vocabulary(tokenizer: Any) -> bool:
    """transformers makes such a one, without a word, of a folder with only a model's config."""
    if not os.path.isdir(tokenizer.name_or_path) or Path(tokenizer.name_or_path, "tokenizer.json").exists():
        return False
    ordinary = tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False).keys() - set(tokenizer.all_special_tokens)
    return len(ordinary) <= 1


def _is_bare_sentencepiece(path: Path) -> bool:
    if path.is_file():
        return path.suffix == ".model"
    return any(path.glob("*.model")) and not (path / "tokenizer.json").exists()

"""What `loader.validation()` would read."""

from collections.abc import Mapping
from typing import Any

from tokenloom.graphs.builder.assembly import Assembly
from tokenloom.graphs.builder.validation import Wishes, assembly_of, held_out_of
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.state import SourceSize


def validation_in(run: Assembly, sizes: Mapping[str, SourceSize]) -> tuple[dict[str, Any], list[str]]:
    """Each loader's figures by its name, and some warnings."""
    figures, warnings = {}, []
    for name, part in held_out_of(run).items() if run.chains.options.subset == "train" else ():
        try:
            held = assembly_of(run, part, Wishes())
        except OptionError as error:
            warnings.append(f"loader.validation() will fail: {error}")
            continue
        if held is None:
            warnings += [] if part.split else [part.too_small]
            continue
        holdout = held.chains.sources[part.source].options.holdout
        if holdout % 1 and not sizes[part.source].exact:  # A sample of such a holdout would read far.
            tokens, exact = sizes[part.source].tokens * holdout / (1 - holdout), False
        else:
            tokens, exact = (size := held.lane_maker.size_of(part.source)).tokens, size.exact
        figures[name] = {"holdout": holdout, "split": part.split, "tokens": round(tokens), "exact": exact}
    return figures, warnings

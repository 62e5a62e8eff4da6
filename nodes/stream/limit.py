"""How often a source may be repeated."""

import math
from collections.abc import Callable

import numpy as np

from tokenloom.nodes.core.ledger import Policy
from tokenloom.nodes.core.node import State
from tokenloom.nodes.core.window import epochs_done
from tokenloom.schemas.columns import Integers
from tokenloom.schemas.errors import OptionError

HARMLESS_EPOCHS = 4
"""Up to here, repeats are nearly as good as new data (Muennighoff et al., 2023)."""
LOWER_IT = "Lower its weight or max_tokens, or raise max_epochs"


class EpochLimit:
    """`passes` over the source make one epoch of its rows. `on_repeat` is called once, when a second begins."""

    def __init__(
        self,
        name: str,
        policy: Policy,
        most: float | None,
        passes: float,
        in_a_mix: bool,
        on_repeat: Callable[[], None] | None,
    ) -> None:
        self._name, self._policy, self._most, self._passes, self._on_repeat = name, policy, most, passes, on_repeat
        self._worth_a_word = HARMLESS_EPOCHS if in_a_mix and most is None else math.inf
        self.watched_from = self._worth_a_word if most is None else math.floor(most / passes)
        """The first epoch whose rows need a check."""
        if on_repeat:
            self.watched_from = min(1, self.watched_from)

    def allowed(self, epochs: Integers, state_after: Callable[[int], State]) -> tuple[int, OptionError | None]:
        """How many of a block's rows, which are of these epochs, are within the limit, and the error for the next."""
        if not len(epochs) or (last := int(epochs.max())) < self.watched_from:
            return len(epochs), None
        name, most = self._name, self._most
        if self._on_repeat and last:
            self._on_repeat()
            self._on_repeat = None
        if last >= self._worth_a_word:
            advice = f"Lower its weight or, if that is meant, set its max_epochs above {HARMLESS_EPOCHS}."
            self._policy.tell(f"epochs of {name}", f"Source {name!r} has passed {HARMLESS_EPOCHS} epochs. {advice}")
            self.watched_from = math.inf
        if most is not None:
            for row in np.flatnonzero((epochs + 1) * self._passes > most).tolist():
                if epochs[row] * self._passes >= most or (epochs_done(state_after(row + 1)) or 0) * self._passes > most:
                    return row, OptionError(f"Source {name!r} has reached max_epochs={most:g}. {LOWER_IT}, and resume.")
        return len(epochs), None

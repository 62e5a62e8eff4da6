"""What the adapters share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tokenloom.graphs.loader import Loader
from tokenloom.graphs.state import gather_state
from tokenloom.schemas.errors import OptionError, StateError


@contextmanager
def from_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f'{error}. Run: pip install "tokenloom[{extra}]"', name=error.name) from error


def check_ranks(loader: Loader, data_parallel_size: int) -> None:
    """Otherwise ranks would train on the same rows, or tensor-parallel peers on different ones."""
    if loader.options.mesh is None and loader.layout.world_size != data_parallel_size:
        raise OptionError(
            f"The loader was made for {loader.layout.world_size} data-parallel ranks, but the trainer has "
            f"{data_parallel_size}. Make it once the process group has started and, with tensor or context "
            "parallelism, pass the data-parallel submesh as `mesh`."
        )


def no_saved_state(adapter: str) -> StateError:
    return StateError(
        "The checkpoint holds no loader state, so the data would start again. Resume from one that was saved with a "
        f"{adapter}, or start a new run from this one's weights."
    )


@dataclass(frozen=True)
class Snapshot:
    """A rank's state from earlier, kept because the loader has read on."""

    state: dict[str, str]

    def state_dict(self) -> dict[str, str]:
        return self.state

    def gather(self) -> dict[str, str]:
        return gather_state(self)


@dataclass(frozen=True)
class Passes:
    """Shows a trainer no length, state or `set_epoch`, from which it would work out a position of its own."""

    one_pass: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.one_pass()


def validation_passes(loader: Loader) -> Passes:
    """The same batches each time, so that scores compare, also across a resume."""
    if not loader.finite:
        raise OptionError("A validation loader must end. Pass repeat=False, or epoch_size.")

    def one_pass() -> Iterator[Any]:
        before = loader.state_dict()  # It may be the training loader too.
        loader.rewind()
        yield from loader
        loader.load_state_dict(before)

    return Passes(one_pass)

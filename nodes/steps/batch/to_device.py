"""Copying batches to the device ahead of their use."""

from collections.abc import Callable, Iterator, Mapping
from copy import copy
from typing import Any, Self

import torch
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.node import Map, Out, Stage, State
from tokenloom.nodes.steps.batch.prefetch import Prefetch
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.errors import OptionError

Copied = tuple[Any, torch.cuda.Event | None]
"""The event marks the copy's end."""


def map_tensors(value: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, Mapping):
        mapped = {name: map_tensors(inner, function) for name, inner in value.items()}
        return Batch.of(mapped, value.info) if isinstance(value, Batch) else mapped
    if type(value) in (list, tuple):
        return type(value)(map_tensors(inner, function) for inner in value)
    return value


class Copier:
    """For a GPU it pins an item's tensors, and queues their copy on a side stream. None leaves them where they are."""

    def __init__(self, device: torch.device | str | int | None) -> None:
        try:
            self._device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise OptionError(f"device={device!r}: {error}") from None
        self.pins = self._device is not None and self._device.type == "cuda"
        if self.pins and not torch.cuda.is_available():
            remedy = "Leave `device` out to stay on the CPU."
            raise OptionError(f"device={str(self._device)!r}, but torch sees no GPU. {remedy}")
        if self._device and self.pins and (self._device.index or 0) >= (gpus := torch.cuda.device_count()):
            raise OptionError(
                f'device={str(self._device)!r}, but torch sees only {gpus}. Pass "cuda" for the current one.'
            )
        self._stream: torch.cuda.Stream | None = None

    def for_this_thread(self) -> Self:
        """The consumer's thread alone knows what a bare "cuda" means."""
        own = copy(self)
        own._stream = torch.cuda.Stream(self._device) if self.pins else None
        return own

    def start(self, item: Any) -> Copied:
        if (stream := self._stream) is None:
            return map_tensors(item, lambda tensor: tensor.to(self._device)), None
        # torch holds on to pinned memory until the copies from it are done.
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            copied = map_tensors(item, lambda tensor: tensor.pin_memory().to(stream.device, non_blocking=True))
        return copied, stream.record_event()

    @staticmethod
    def finish(item: Any, event: torch.cuda.Event | None) -> Any:
        if event is not None:
            stream = torch.cuda.current_stream(event.device)
            stream.wait_event(event)
            # Otherwise the side stream could reuse the memory while this one still reads it.
            map_tensors(item, lambda tensor: tensor.record_stream(stream))
        return item

    def ahead(self, items: Iterator[Any], is_ready: Callable[[], bool]) -> Iterator[Any]:
        """Before an item is handed out, the next one's copy starts, if that item can be had without a wait."""
        return items if self._device is None else self._one_ahead(items, is_ready)

    def _one_ahead(self, items: Iterator[Any], is_ready: Callable[[], bool]) -> Iterator[Any]:
        for copied in map(self.start, items):
            while is_ready():
                coming = self.start(next(items))
                yield self.finish(*copied)
                copied = coming
            yield self.finish(*copied)


class StartCopy(Map[Any, Copied]):
    gives, costly, validate = tuple, False, False

    def __init__(self, source: BaseNode[Any], copier: Copier) -> None:
        super().__init__(source)
        self._copier = copier

    def restore(self, state: State | None) -> State | None:
        self._copier = self._copier.for_this_thread()
        return state

    def apply(self, item: Any) -> Copied:
        return self._copier.start(item)


class ToDevice(Stage[Copied, Out]):
    """A thread starts each copy `depth` items ahead, and the consumer's stream waits for it."""

    def __init__(self, source: BaseNode[Out], device: torch.device | str | int, depth: int = 4) -> None:
        super().__init__(Prefetch(StartCopy(source, Copier(device)), depth))
        self.gives = getattr(source, "gives", None)

    def next(self) -> Out:
        item: Out = Copier.finish(*self.pull())
        return item

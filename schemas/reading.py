"""What a format needs to know besides the file."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tokenloom.schemas.geometry import GEOMETRY, Geometry
from tokenloom.schemas.options.common import ReadOptions
from tokenloom.schemas.records.document import PACKING_FIELDS


class Boundaries(NamedTuple):
    """What tells how a flat token file is divided, should it lack the EOS."""

    bos_id: int | None = None
    special: tuple[int, ...] = ()
    """The other ids that might end its documents."""
    are_added: bool = False
    """Whether each record gets a BOS or an EOS."""


@dataclass(frozen=True)
class Reading:
    options: ReadOptions = field(default_factory=ReadOptions)
    fields: tuple[str, ...] | None = None
    """The top-level fields that the graph reads, so that others need not be decoded. None means all."""
    optional: tuple[str, ...] = ()
    """Those of `fields` that do not make a record by themselves, such as an id."""
    eos_id: int | None = None
    """The id that ends a document in a flat token file."""
    boundaries: Boundaries = field(default_factory=Boundaries)
    span: int | None = None
    """How many tokens of a flat token file without a delimiter make one record. By default the geometry says."""
    block_bytes: int = GEOMETRY.block_bytes
    main: tuple[str, ...] | None = None
    """The fields that hold the content, if not all of `fields` do."""
    geometry: Geometry = GEOMETRY

    def __or__(self, other: "Reading") -> "Reading":
        """What two steps need. For the rest, the first that says so decides."""
        main = [one.fields if one.main is None else one.main for one in (self, other)]
        return replace(
            self,
            fields=_union(self.fields, other.fields),
            main=_union(*main),
            optional=_union(self.optional, other.optional) or (),
            eos_id=other.eos_id if self.eos_id is None else self.eos_id,
            boundaries=other.boundaries if self.boundaries == Boundaries() else self.boundaries,
            span=self.span or other.span,
        )

    @property
    def weighed(self) -> tuple[str, ...] | None:
        """The columns that count toward a window, or None for all. Those of boundaries have no part in the order."""
        if not self.geometry.weighs_all_columns:
            return self.main
        return self.fields and tuple(name for name in self.fields if name not in PACKING_FIELDS)

    @property
    def record_tokens(self) -> int:
        return self.span or self.geometry.flat_record_tokens


def _union(first: tuple[str, ...] | None, second: tuple[str, ...] | None) -> tuple[str, ...] | None:
    """None stands for all names."""
    return None if first is None or second is None else tuple(dict.fromkeys((*first, *second)))

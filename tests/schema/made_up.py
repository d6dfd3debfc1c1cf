"""A made-up protocol that uses every kind of class and field, as an engine would declare it."""

import dataclasses
import datetime
import decimal
import enum
import uuid
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypedDict, TypeVar

import msgspec
import numpy
from msgspec import UNSET, Meta, Struct, UnsetType

import ts_wire

Item = TypeVar("Item")
Rank = Annotated[int, Meta(ge=0, lt=64)]


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Mode(enum.Enum):
    FAST = "fast"
    SLOW = "slow"


class Span(NamedTuple):
    start: Rank
    end: int = -1


class Labels(TypedDict, total=False):
    owner: str
    _weight: float


@dataclasses.dataclass(frozen=True)
class Sampling:
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    stop: frozenset[int] = frozenset()
    n: int = 1

    def __post_init__(self):
        assert 0 < self.n < 2**40


class Started(Struct, tag="started", omit_defaults=True):
    worker: Annotated[str, Meta(min_length=1, max_length=8)]
    mode: Mode = Mode.FAST


class Stopped(Struct, tag="stopped", rename="camel", forbid_unknown_fields=True):
    exit_code: Annotated[int, Meta(multiple_of=8)] | UnsetType = UNSET


class Base(Struct, tag=True, array_like=True):
    pass


class Submit(Base):
    rank: Rank
    ids: Annotated[list[int], Meta(min_length=1, max_length=6)]
    sampling: Sampling
    span: Span | None = None
    labels: Labels = {}
    access: Access = Access.READ


class Report(Base):
    events: list[Started | Stopped]
    seen: Annotated[set[Literal["a", "b", "c"]], Meta(min_length=2)]
    blob: Annotated[bytearray, Meta(max_length=3)]
    extra: Any = None


class Stamp(Struct, tag=7, array_like=True):
    at: Annotated[datetime.datetime, Meta(tz=True)]
    day: datetime.date
    id: uuid.UUID
    cost: decimal.Decimal
    raw: msgspec.Raw
    ext: msgspec.msgpack.Ext


Request = Submit | Report
Event = Started | Stopped


class Box(Struct, Generic[Item]):
    name: Annotated[str, Meta(pattern="^[a-z]{2}[0-9]$")]
    item: Item


Boxed = Box[Span]


class Handle:
    """Only hooks can write it."""


class Hooked(Struct):
    data: numpy.ndarray
    handle: Handle | None = None


class Trainer(ts_wire.Wire, layout="map", family=True, tag_field="op"):
    pass


@dataclasses.dataclass
class Save(Trainer, tag="save"):
    rank: Rank
    sampling: Sampling
    spans: set[Span]
    labels: Labels
    when: uuid.UUID | None = None
    name: str = dataclasses.field(default="", metadata={"wire_name": "tag"})


@dataclasses.dataclass
class Quit(Trainer, omit_defaults=True):
    code: int = 0

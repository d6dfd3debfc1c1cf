"""Makes up declarations of every kind that msgspec takes, each with a way to make its values."""

import collections.abc as abc
import dataclasses
import datetime
import decimal
import enum
import itertools
import types
import typing
import uuid
from collections.abc import Callable
from random import Random
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import UNSET, Meta
from msgspec.msgpack import Ext

_Item = TypeVar("_Item")
_INTS = [0, 1, 2, -1, -33, 127, 128, 300, 70_000, -70_000, 1 << 31, 1 << 40, -(1 << 63), 2**64 - 1]
_FLOATS = [0.0, -0.0, 1.0, 0.5, -2.5, 1e300, float("inf")]
# Some of them stand for other types under `strict=False`.
_TEXTS = ["", "a", "b", "é", "1", "-2", "1.0", "1e400", "9" * 30, "nan", "TRUE", "null", "x" * 300]
_MOMENT = datetime.datetime(2024, 2, 29, 12, 30, 15, 500)
_UTC = datetime.timezone.utc


class Declared(NamedTuple):
    annotation: Any
    make: Callable[[Random], Any]


class Custom:
    """A class that only the hooks know."""

    def __init__(self, content: Any) -> None:
        self.content = content


def enc_hook(value: Any) -> Any:
    if type(value) is not Custom:
        raise NotImplementedError
    return value.content


def dec_hook(cls: type, content: Any) -> Custom:
    return Custom(content)


def _one_of(annotation: Any, *values: Any) -> Declared:
    return Declared(annotation, lambda rng: rng.choice(values))


_Mode = enum.Enum("_Mode", {"A": "a", "B": "b", "ONE": "1"})
_Level = enum.IntEnum("_Level", {"LOW": 0, "HIGH": 300, "BELOW": -1})
_Code = enum.Enum("_Code", {"ONE": 1, "TWO": 2})
_Flags = enum.IntFlag("_Flags", {"READ": 1, "WRITE": 2})
_HASHABLE = [
    _one_of(None, None),
    _one_of(bool, True, False),
    _one_of(int, *_INTS),
    _one_of(float, *_FLOATS, 3),
    _one_of(str, *_TEXTS),
    _one_of(bytes, b"", b"a", bytes(16), bytes(300)),
    _one_of(Any, None, 1, "a", 0.5, (1, ("a",)), _MOMENT.replace(tzinfo=_UTC)),
    *(_one_of(cls, *cls.__members__.values()) for cls in (_Mode, _Level, _Code)),
    _one_of(_Flags, *map(_Flags, range(4))),
    _one_of(Literal["a", 1, None], "a", 1, None),
    _one_of(Literal[True], True),
    _one_of(typing.NewType("Rank", int), 0, 1),
    _one_of(Annotated[int, Meta(gt=0, le=300, multiple_of=2)], 2, 128, 300),
    _one_of(Annotated[float, Meta(ge=0, lt=1.5, multiple_of=0.5)], 0.0, 0.5, 1),
    _one_of(Annotated[str, Meta(min_length=1, max_length=2, pattern="^[aé1]")], "a", "éé"),
    _one_of(Annotated[bytes, Meta(max_length=1)], b"", b"a"),
    _one_of(datetime.datetime, _MOMENT, _MOMENT.replace(tzinfo=_UTC)),
    _one_of(Annotated[datetime.time, Meta(tz=False)], _MOMENT.time()),
    _one_of(datetime.date, _MOMENT.date()),
    _one_of(datetime.timedelta, datetime.timedelta(1, 5)),
    _one_of(uuid.UUID, uuid.UUID(int=7)),
    _one_of(decimal.Decimal, decimal.Decimal("1.50")),
    _one_of(Custom, Custom(1), Custom(("a", 2))),
]
_UNHASHABLE = [
    _one_of(Any, [1, 2, "a", [], [0.5], [3]], {"b": 1, "a": {2}}, Ext(5, b"abcd"), [[1] * 20]),
    _one_of(bytearray, bytearray(b"ab")),
    _one_of(memoryview, memoryview(b"ab")),
    _one_of(Ext, Ext(1, b""), Ext(-2, bytes(3))),
    _one_of(msgspec.Raw, msgspec.Raw(b"\x92\x01\xa1a"), msgspec.Raw(b"\xc0")),
]


def stray_value(rng: Random) -> Any:
    return rng.choice(_HASHABLE + _UNHASHABLE).make(rng)


class Declarer:
    """Draws declarations from one source of randomness.

    Attributes:
        stray_share: How many of the fields that are made from now on get a value of any type.
        instances: Each struct that has been made, as an instance of a class.
    """

    def __init__(self, rng: Random) -> None:
        self.stray_share = 0.0
        self.instances: list[Any] = []
        self._rng, self._numbers = rng, itertools.count()

    def any_type(self, depth: int = 3, is_hashed: bool = False) -> Declared:
        if depth <= 0 or self._rng.random() < 0.3:
            leaves = _HASHABLE if is_hashed else _HASHABLE + _UNHASHABLE
            return self._rng.choice(leaves[:5] if self._rng.random() < 0.4 else leaves)
        kinds = [self._tuple, self._union, self._union, self._named_tuple, self.struct]
        if not is_hashed:
            kinds += [self._list, self._list, self._set, self._dict, self._typed_dict]
            kinds += [self.dataclass, self._tagged_union, self._generic]
        return self._rng.choice(kinds)(depth - 1, is_hashed)

    def _coin(self, share: float = 0.5) -> bool:
        return self._rng.random() < share

    def _name(self) -> str:
        return f"Made{next(self._numbers)}"

    def _several(self, item: Declared, rng: Random) -> list[Any]:
        return [self._value(item, rng) for _ in range(rng.choice([0, 1, 1, 2, 3, 18]))]

    def _value(self, declared: Declared, rng: Random) -> Any:
        is_stray = self.stray_share and rng.random() < self.stray_share
        return stray_value(rng) if is_stray else declared.make(rng)

    def _collection(self, origins: list[Any], item: Declared, cls: Any) -> Declared:
        annotation = self._rng.choice(origins)[item.annotation]
        if self._coin(0.15):
            annotation = Annotated[annotation, Meta(min_length=1, max_length=3)]
        return Declared(annotation, lambda rng: cls(self._several(item, rng)))

    def _list(self, depth: int, is_hashed: bool) -> Declared:
        return self._collection([list, abc.Sequence], self.any_type(depth - 1), list)

    def _set(self, depth: int, is_hashed: bool) -> Declared:
        def as_set(items: list[Any]) -> Any:
            try:
                return set(items)
            except TypeError:
                return items

        return self._collection([set, frozenset, abc.Set], self.any_type(depth - 1, True), as_set)

    def _dict(self, depth: int, is_hashed: bool) -> Declared:
        key, value = self.any_type(depth - 1, True), self.any_type(depth)

        def make(rng: Random) -> Any:
            pairs = [(key.make(rng), self._value(value, rng)) for _ in range(rng.randrange(4))]
            try:
                return dict(pairs)
            except TypeError:
                return {}

        origin: Any = self._rng.choice([dict, abc.Mapping])
        return Declared(origin[key.annotation, value.annotation], make)

    def _tuple(self, depth: int, is_hashed: bool) -> Declared:
        items = [self.any_type(depth, is_hashed) for _ in range(self._rng.randrange(1, 4))]
        if self._coin():
            annotation = types.GenericAlias(tuple, (items[0].annotation, ...))
            return Declared(annotation, lambda rng: tuple(self._several(items[0], rng)[:3]))
        annotation = types.GenericAlias(tuple, tuple(item.annotation for item in items))
        return Declared(annotation, lambda rng: tuple(self._value(item, rng) for item in items))

    def _union(self, depth: int, is_hashed: bool) -> Declared:
        members = [self.any_type(depth, is_hashed) for _ in range(self._rng.randrange(1, 4))]
        spelled = str([member.annotation for member in members])
        if "tuple[" in spelled and "Meta(" in spelled:
            return members[0]  # beside a constraint, msgspec misreads the length of a fixed tuple
        if "datetime.datetime" in spelled and ".Ext" in spelled:
            return members[0]  # one of the differences that the docs list
        union = _either([*members, _HASHABLE[0]] if self._coin() else members)
        try:
            msgspec.inspect.type_info(union.annotation)
        except TypeError:
            return members[0]
        return union

    def _fields(self, depth: int, is_hashed: bool) -> dict[str, Declared]:
        count = self._rng.choice([0, 1, 2, 3, 4, 17])
        names = [f"{self._rng.choice('fgh')}_{index}" for index in range(count)]
        return {name: self.any_type(depth if count < 5 else 0, is_hashed) for name in names}

    def _instances(self, cls: Any, fields: dict[str, Declared], optional: list[str]) -> Declared:
        def make(rng: Random) -> Any:
            given = [name for name in fields if name not in optional or rng.random() < 0.6]
            instance = cls(**{name: self._value(fields[name], rng) for name in given})
            if type(instance) is not dict:
                self.instances.append(instance)
            return instance

        return Declared(cls, make)

    def _defaults(self, fields: dict[str, Declared], field: Any) -> dict[str, Any]:
        defaults = {}
        for name, declared in fields.items():
            value = declared.make(self._rng) if self._coin() else dataclasses.MISSING
            if type(value) in (list, set, dict) and not value:
                defaults[name] = field(default_factory=type(value))
            elif type(value) in (type(None), bool, int, float, str, bytes):
                defaults[name] = field(default=value)
            elif value is not dataclasses.MISSING:
                defaults[name] = field(default_factory=lambda value=value: value)
        return defaults

    def struct(self, depth: int, is_hashed: bool = False, **options: Any) -> Declared:
        fields = self._fields(depth, is_hashed)
        defaults = self._defaults(fields, msgspec.field)
        flags = ["array_like", "omit_defaults", "forbid_unknown_fields", "frozen", "gc"]
        options = {
            **{flag: self._coin() for flag in flags},
            "tag": self._rng.choice([None, None, True, "a", 300]),
            "rename": self._rng.choice([None, "camel", "upper"]),
            **options,
            **({"frozen": True} if is_hashed else {}),
        }
        options["dict"] = options["gc"] and self._coin(0.2)
        annotations = {name: declared.annotation for name, declared in fields.items()}
        if fields and not options["array_like"] and self._coin(0.2):
            name = next(iter(fields))
            annotations[name] = typing.Union[annotations[name], msgspec.UnsetType]  # noqa: UP007
            defaults[name] = UNSET
        listed: Any = [(n, annotations[n], defaults.get(n, msgspec.NODEFAULT)) for n in fields]
        namespace = {"__post_init__": lambda self: None} if self._coin(0.2) else {}
        cls = msgspec.defstruct(self._name(), listed, kw_only=True, namespace=namespace, **options)
        return self._instances(cls, fields, list(defaults))

    def _tagged_union(self, depth: int, is_hashed: bool) -> Declared:
        tags: list[Any] = self._rng.choice([["a", "b", True], [0, -1, 70_000]])
        common: Any = {"array_like": self._coin(), "tag_field": self._rng.choice(["type", "_tag"])}
        return _either([self.struct(depth, tag=tag, **common) for tag in tags])

    def _generic(self, depth: int, is_hashed: bool) -> Declared:
        item = self.any_type(depth)
        listed: Any = [("one", _Item), ("many", types.GenericAlias(list, _Item))]
        generic: Any = Generic
        written = msgspec.Struct, generic[_Item]
        bases, namespace = types.resolve_bases(written), {"__orig_bases__": written}
        cls: Any = msgspec.defstruct(self._name(), listed, bases=bases, namespace=namespace)
        fields = {"one": item, "many": Declared(list, lambda rng: [self._value(item, rng)])}
        return Declared(cls[item.annotation], self._instances(cls, fields, []).make)

    def dataclass(self, depth: int, is_hashed: bool = False) -> Declared:
        fields = _without_raw(self._fields(depth, False))
        defaults = self._defaults(fields, dataclasses.field)
        listed = [(n, fields[n].annotation, defaults.get(n, dataclasses.field())) for n in fields]
        cls = dataclasses.make_dataclass(
            self._name(), listed, kw_only=True, slots=self._coin(), frozen=self._coin()
        )
        return self._instances(cls, fields, list(defaults))

    def _named_tuple(self, depth: int, is_hashed: bool) -> Declared:
        fields = self._fields(depth, is_hashed)
        optional = list(fields)[self._rng.randrange(len(fields) + 1) :]

        def fill(body: dict[str, Any]) -> None:
            body["__annotations__"] = {name: each.annotation for name, each in fields.items()}
            body["__module__"] = __name__
            body.update({name: fields[name].make(self._rng) for name in optional})

        cls = types.new_class(self._name(), (NamedTuple,), {}, fill)
        return self._instances(cls, fields, optional)

    def _typed_dict(self, depth: int, is_hashed: bool) -> Declared:
        fields, is_total = _without_raw(self._fields(depth, False)), self._coin()
        annotations = {name: declared.annotation for name, declared in fields.items()}
        declare: Any = typing.TypedDict
        cls = declare(self._name(), annotations, total=is_total)
        return self._instances(cls, fields, [] if is_total else list(fields))


def _without_raw(fields: dict[str, Declared]) -> dict[str, Declared]:
    """msgspec reads no `Raw` in a TypedDict's required key, or a dataclass field with a factory."""
    return {name: each for name, each in fields.items() if each.annotation is not msgspec.Raw}


def _either(members: list[Declared]) -> Declared:
    union: Any = typing.Union
    annotation = union[tuple(member.annotation for member in members)]
    return Declared(annotation, lambda rng: rng.choice(members).make(rng))

"""Describes classes that are in memory, ours or a program's, from the plans that the codec runs."""

import dataclasses
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING
from enum import Enum, Flag
from typing import Any, get_args

from ts_wire import frames
from ts_wire.codec import classes, hints, plan
from ts_wire.codec.annotations import node_of
from ts_wire.codec.declaration import Declaration
from ts_wire.codec.plan import Kind, Maker, Node
from ts_wire.codec.values import loaded_from_msgspec
from ts_wire.errors import DeclarationError, EncodeError
from ts_wire.messages import conventions
from ts_wire.messages.catalog import STRUCTS
from ts_wire.messages.control_families import ControlOutput, ControlRequest
from ts_wire.schema import defaults, limits
from ts_wire.schema.errors import SchemaError
from ts_wire.schema.model import (
    ANY,
    HOOKED,
    UNSET,
    Choice,
    Description,
    FieldSpec,
    RequestType,
    StructSpec,
    Type,
    as_name,
    union_of,
)

CURRENT_NAME = "revision 1"
_ATTRIBUTE = re.compile(r"^    (\w+): (.*(?:\n        .*)*)", re.MULTILINE)
_EMPTY_FACTORIES = (list, set, frozenset, tuple, dict, str, bytes, bytearray, int, float, bool)


@functools.cache
def own_messages() -> Description:
    own = set(STRUCTS.values())
    described = _Describer(own.__contains__).describe(
        CURRENT_NAME, [cls.__wire__ for cls in STRUCTS.values()]
    )
    requests, replies = (
        tuple(name for name, cls in STRUCTS.items() if issubclass(cls, family))
        for family in (ControlRequest, ControlOutput)
    )
    request_types = {
        "add": (frames.ADD, _any_of(["TokenizedGenerateReqInput"])),
        "abort": (frames.ABORT, Type("list", (Type("str"),))),
        "control": (frames.CONTROL, _any_of([*requests, "ControlCall"])),
        "encode": (frames.ENCODE, _any_of(["EncodeRequest"])),
    }
    return dataclasses.replace(
        described,
        unions={
            "ControlRequest": requests,
            "ControlOutput": replies,
            "GatewayOutput": ("BatchTokenIDOutSlim", "ControlReplySlim", *replies),
        },
        request_types={
            name: RequestType(byte=byte[0], payload=payload)
            for name, (byte, payload) in request_types.items()
        },
    )


def describe_classes(name: str, roots: Sequence[Declaration]) -> Description:
    """Describe these classes, and then all that they hold.

    Raises:
        SchemaError: A `Wire` class is wrongly declared, or there are too many classes.
    """
    return _Describer(lambda cls: True).describe(name, roots)


def declarations_by_name(roots: Sequence[Declaration]) -> dict[str, Declaration]:
    """Return the classes of that description, the roots first."""
    describer = _Describer(lambda cls: True)
    return dict(zip(describer.describe("", roots).messages, describer.queue, strict=True))


def variants_of(declaration: Declaration) -> list[Declaration]:
    """Return the classes that a field of this class's type may hold.

    Raises:
        SchemaError: Two modules claim one of its tags, so that it decodes neither class.
    """
    for tag, modules in declaration.contested.items():
        raise SchemaError(
            f"{declaration.cls.__name__}: the modules {' and '.join(sorted(modules))} both have a "
            f"class with the tag {tag!r}; export each to a file by itself, and use those"
        )
    return (
        list(declaration.variants.values()) if declaration.wire_tag is not None else [declaration]
    )


def _any_of(names: Iterable[str]) -> Type:
    return union_of(Type("struct", name=name) for name in names)


class _Describer:
    """`is_wanted` says which of a family's variants to describe."""

    def __init__(self, is_wanted: Callable[[type], bool]) -> None:
        self._is_wanted = is_wanted
        # By class, with its type arguments. One class may have a declaration for each style.
        self._names: dict[object, str] = {}
        self._taken: set[str] = set()
        self.queue: list[Declaration] = []
        self._enums: dict[str, dict[str, Choice]] = {}
        self._remarks: list[str] = []

    def describe(self, name: str, roots: Sequence[Declaration]) -> Description:
        names = list(map(self._struct_name, roots))
        structs = list(map(self._struct, self.queue))  # describing one may append others
        messages = {
            struct.name: dataclasses.replace(struct, reply=self._reply_to(declaration.cls))
            for declaration, struct in zip(self.queue, structs, strict=True)
        }
        return Description(
            name=as_name(name),
            messages=messages,
            enums=self._enums,
            unions=self._descendants(),
            remarks=tuple(self._remarks),
            root=names[0] if len(names) == 1 else None,
        )

    def _descendants(self) -> dict[str, tuple[str, ...]]:
        descendants: dict[str, tuple[str, ...]] = {}
        for declaration in self.queue:
            for base in map(self._names.get, declaration.cls.__mro__[1:]):
                if base is not None:
                    descendants[base] = (*descendants.get(base, ()), self._struct_name(declaration))
        return descendants

    def _name_of(self, annotation: Any) -> str:
        """Return a class's name, with its module's if another class has taken the bare one."""
        if annotation not in self._names:
            name, module = _spelled(annotation), hints.class_of(annotation).__module__
            choices = map(as_name, (name, f"{module}.{name}", f"{len(self._names)}.{name}"))
            self._names[annotation] = next(each for each in choices if each not in self._taken)
            self._taken.add(self._names[annotation])
            if len(self._names) > limits.MAX_STRUCTS:
                raise SchemaError(f"more classes than the limit of {limits.MAX_STRUCTS:,}")
        return self._names[annotation]

    def _struct_name(self, declaration: Declaration) -> str:
        if declaration.annotation not in self._names:
            self.queue.append(declaration)
        return self._name_of(declaration.annotation)

    def _reply_to(self, cls: type) -> str | None:
        if issubclass(cls, ControlRequest) and cls in STRUCTS.values():
            return self._names.get(cls.reply_type())
        name = conventions.reply_name(cls.__name__) or ""
        # The module may give that name to another class.
        reply = getattr(sys.modules.get(cls.__module__), name, None)
        if isinstance(reply, type):
            return self._names.get(reply)
        return name if name in self._taken and name not in self._enums else None

    def _struct(self, declaration: Declaration) -> StructSpec:
        cls, name = declaration.cls, self._names[declaration.annotation]
        docs = {key: text for base in reversed(cls.__mro__) for key, text in _field_docs(base)}
        try:
            declared = list(classes.fields_of(declaration))
        except DeclarationError as error:
            raise SchemaError(f"{name}: {error}") from None
        return StructSpec(
            name=name,
            layout=declaration.layout,
            fields=tuple(self._field(declaration, each, docs) for each in declared),
            tag=declaration.wire_tag,
            tag_field=declaration.tag_field,
            refuses_unknown=declaration.forbids_unknown,
            omits_defaults=declaration.omits_defaults and declaration.layout == "map",
            direction=conventions.direction_of(cls.__name__),
            doc="\n\n".join(map(_one_line, _docstring(cls)[0].strip().split("\n\n"))),
        )

    def _field(
        self, owner: Declaration, field: classes.DeclaredField, docs: dict[str, str]
    ) -> FieldSpec:
        place = f"{self._names[owner.annotation]}.{field.attribute}"
        unresolved: list[str] = []
        try:
            type_ = self._type(node_of(field.annotation(), owner.style), unresolved)
        except DeclarationError as error:
            # msgspec writes such a field all the same, but a `Wire` class cannot be used at all.
            if owner.maker is Maker.WIRE:
                raise SchemaError(f"{place}: {error}") from None
            type_, unresolved = ANY, [f"its type ({error})"]
        unresolved = list(dict.fromkeys(map(as_name, unresolved)))
        if unresolved:
            self._remarks.append(
                f"{place}: cannot resolve {', '.join(unresolved)}, so it is {type_}"
            )
        has_wire_name = owner.layout == "map" or owner.maker is Maker.WIRE
        spec = FieldSpec(
            name=field.name if has_wire_name else field.attribute,
            type=type_,
            unresolved=tuple(unresolved),
            doc=docs.get(field.attribute, ""),
        )
        if field.default is MISSING and field.default_factory is None:
            return spec
        return dataclasses.replace(spec, required=False, **_default(field))

    def _type(self, node: Node, unresolved: list[str]) -> Type:
        if node.kind is Kind.CUSTOM:
            cls = hints.class_of(node.cls)
            name = f"{cls.__module__}.{cls.__qualname__}"
            if name not in HOOKED and cls is not object:
                unresolved.append(cls.__qualname__)
            return HOOKED.get(name, ANY)
        items = tuple(self._type(item, unresolved) for item in node.items)
        match node.kind:
            case Kind.CHOICE if node.enum is None:
                return Type("literal", values=tuple(node.choices))
            case Kind.CHOICE if node.enum is not None:
                return Type("int") if issubclass(node.enum, Flag) else self._enum(node.enum)
            case Kind.STRUCT | Kind.TAGGED:
                variants = [variant for each in node.declarations for variant in variants_of(each)]
                if not variants:
                    unresolved.append(f"the variants of {node.name}")
                    return ANY
                return _any_of(self._struct_name(v) for v in variants if self._is_wanted(v.cls))
            case Kind.UNION:
                return union_of(items)
            case Kind.RAW:
                return ANY
            case Kind.DELEGATED:
                return Type("datetime" if node.cls.__name__ == "datetime" else "str")
        type_ = Type("set" if node.unordered else node.kind.name.lower(), items)
        bounds = dataclasses.asdict(node.constraints) if node.constraints else {}
        if (pattern := bounds.get("pattern")) and as_name(pattern) != pattern:
            unresolved.append(f"pattern={bounds.pop('pattern')!r}")
        return type_.constrained(bounds)

    def _enum(self, cls: type[Enum]) -> Type:
        name = self._name_of(cls)
        self._enums[name] = {key: member.value for key, member in cls.__members__.items()}
        return Type("enum", name=name)


def _spelled(annotation: Any) -> str:
    cls, arguments = hints.class_of(annotation), get_args(annotation)
    name = cls.__qualname__.rpartition("<locals>.")[2] if isinstance(cls, type) else str(cls)
    return f"{name}[{', '.join(map(_spelled, arguments))}]" if arguments else name


def _default(field: classes.DeclaredField) -> dict[str, Any]:
    """Return a field's `default`, or its `computed_default` if that is no constant."""
    value, factory = field.default, field.default_factory
    if value is plan.ABSENT or (factory is None and value is loaded_from_msgspec("UNSET", MISSING)):
        return {"computed_default": UNSET}
    if factory is not None:
        code = getattr(factory, "__code__", None)
        # A function that names nothing gives the same value each time. No other is called.
        is_constant = code is not None and not (
            code.co_names or code.co_freevars or code.co_argcount
        )
        if not is_constant and factory not in _EMPTY_FACTORIES:
            name = getattr(factory, "__qualname__", type(factory).__name__)
            return {"computed_default": as_name(f"default_factory={name}")}
        value = factory()
    if _is_plain(value):
        try:
            return {"default": defaults.notation_of(value)}
        except EncodeError:
            pass
    return {"computed_default": as_name(f"a {type(value).__qualname__}")}


def _is_plain(value: object) -> bool:
    if type(value) in (list, tuple, set, frozenset):
        return all(map(_is_plain, value))  # type: ignore[call-overload]
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    return value is None or isinstance(value, (int, float, str, bytes, bytearray, Enum))


def _docstring(cls: type) -> tuple[str, str]:
    """Return a class's own prose, and its list of attributes."""
    text = inspect.cleandoc(cls.__doc__ or "")
    is_generated = text.startswith(f"{cls.__name__}(")
    prose, _, attributes = ("" if is_generated else text).partition("\nAttributes:\n")
    return prose, attributes


def _field_docs(cls: type) -> list[tuple[str, str]]:
    return [(name, _one_line(text)) for name, text in _ATTRIBUTE.findall(_docstring(cls)[1])]


def _one_line(text: str) -> str:
    return "".join(filter(str.isprintable, " ".join(text.split())))

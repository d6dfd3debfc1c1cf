"""The rules of msgspec and of `Wire` for a class's fields, their order and its tag."""

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ts_wire.codec.annotations import WIRE_NAME
from ts_wire.schema.source.constants import Constants, NotConstantError
from ts_wire.schema.source.names import Meaning, Names
from ts_wire.schema.source.scopes import Class, Expression, statements

STRUCT = "msgspec.Struct"
_WIRE, _MESSAGE = "ts_wire.wire.Wire", "ts_wire.wire.Message"
_TYPED_DICT = "typing.TypedDict"
_INHERITED = (
    *("array_like", "tag", "tag_field", "rename", "forbid_unknown_fields", "omit_defaults"),
    "layout",
)
_DATACLASS_DECORATORS = ("dataclasses.dataclass", "pydantic.dataclasses.dataclass")
# Each works only in its own library's classes. Any other class takes its result as a plain default.
_FIELD_FUNCTIONS = (
    *("msgspec.field", "dataclasses.field", "pydantic.Field"),
    *("attrs.field", "attrs.Factory", "attr.field", "attr.ib", "attr.Factory"),
)
_NAMED_TUPLE_OPTIONS = {"array_like": True, "forbid_unknown_fields": True}
_FIELDLESS_BASES = (
    *(STRUCT, _WIRE, _TYPED_DICT, "typing.NamedTuple"),
    *("typing.Generic", "typing.Protocol", "abc.ABC", "object"),
)
_NOT_A_FIELD = re.compile(r"(\w+\.)?(ClassVar|InitVar|KW_ONLY)\b")
_CASES: dict[object, Callable[[str], str]] = {"str.lower": str.lower, "str.upper": str.upper}


@dataclass(frozen=True, slots=True, kw_only=True)
class Slot:
    """One annotated name of a class body."""

    attribute: str
    wire_name: str
    annotation: Expression
    default: Expression | None = None
    factory: Expression | None = None
    is_keyword_only: bool = False
    may_be_absent: bool = False
    overridden: frozenset[Expression] = frozenset()


@dataclass(slots=True)
class Declared:
    """A class's fields in wire order, and its options, with what it inherits."""

    slots: dict[str, Slot] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    is_family: bool = False

    @property
    def is_map(self) -> bool:
        return not self.options.get("array_like")

    def inherit(self, base: "Declared") -> None:
        self.options |= base.options
        for name, slot in base.slots.items():
            earlier = self.slots.get(name, slot)
            # The leftmost base gives the default, but the type follows the method resolution order.
            typed = earlier if slot.annotation in earlier.overridden else slot
            self.slots[name] = replace(
                slot,
                wire_name=earlier.wire_name if slot.wire_name == name else slot.wire_name,
                annotation=typed.annotation,
                overridden=earlier.overridden | slot.overridden,
            )

    def set_options(self, own: dict[str, Any]) -> None:
        """Apply a class's own options. What it turns off is absent, and so is not inherited."""
        options = self.options | {key: own[key] for key in _INHERITED if key in own}
        if options.get("tag") is False:
            options |= {"tag": None, "tag_field": None}
        elif "tag" in options:
            options.setdefault("tag_field", "type")
        self.options = {key: value for key, value in options.items() if value is not None}

    def set_wire_options(self, own: dict[str, Any]) -> None:
        """Apply the options of a `Wire` class, and say them as msgspec would."""
        options = self.options | {key: own[key] for key in _INHERITED if key in own}
        layout = options.get("layout", "array")
        inherited = None if self.options.get("array_like") else self.options.get("tag_field")
        # Here a class has a `tag_field` exactly if it is tagged.
        options["tag_field"] = own.get("tag_field") or inherited or "type"
        is_tagged_map = inherited or any(own.get(key) for key in ("tag", "tag_field", "family"))
        if layout == "array" or (layout == "map" and not is_tagged_map):
            del options["tag_field"]
        self.options = options | {"array_like": layout != "map", "tag": own.get("tag")}
        self.is_family = bool(own.get("family"))


class Declarations:
    """Reads structs (msgspec's, and `Wire` classes), dataclasses, named tuples and typed dicts."""

    def __init__(self, names: Names, constants: Constants, remark: Callable[[Class, str], None]):
        self._names = names
        self._constants = constants
        self._remark = remark
        self._declared: dict[Class, Declared] = {}

    def is_struct(self, cls: Class) -> bool:
        return self._is_msgspec(cls) or self.is_wire(cls)

    def is_wire(self, cls: Class) -> bool:
        return not self._constants.ancestors(cls).isdisjoint((_WIRE, _MESSAGE))

    def has_fields(self, cls: Class) -> bool:
        kinds = self.is_struct, self._is_named_tuple, self._is_typed_dict, self._is_dataclass
        return any(is_of_kind(cls) for is_of_kind in kinds)

    def of(self, cls: Class) -> Declared:
        if cls not in self._declared:
            self._declared[cls] = Declared()  # bases that lead in a circle
            self._declared[cls] = self._read(cls)
        return self._declared[cls]

    def tag(self, cls: Class) -> object:
        """Return the class's tag, or None if it has none."""
        options = self.of(cls).options
        tag = options.get("tag")
        if "tag_field" not in options:
            return None
        if tag is None or tag is True:
            return cls.name if self.is_wire(cls) else cls.qualified_name
        return tag(cls.qualified_name) if callable(tag) else tag

    def _is_msgspec(self, cls: Class) -> bool:
        return STRUCT in self._constants.ancestors(cls)

    def _is_typed_dict(self, cls: Class) -> bool:
        return _TYPED_DICT in self._constants.ancestors(cls)

    def _is_named_tuple(self, cls: Class) -> bool:
        return "typing.NamedTuple" in self._constants.ancestors(cls)

    def _is_dataclass(self, cls: Class) -> bool:
        return any(each in _DATACLASS_DECORATORS for each in self._decorators(cls))

    def _decorators(self, cls: Class) -> list[Meaning]:
        callees = (
            each.func if isinstance(each, ast.Call) else each for each in cls.node.decorator_list
        )
        return [self._names.resolve(cls.in_header(callee)) for callee in callees]

    def _field_functions(self, cls: Class) -> tuple[str, ...]:
        """Return the functions that declare a field in this kind of class."""
        if self._is_msgspec(cls):
            return ("msgspec.field",)
        if "pydantic.dataclasses.dataclass" in self._decorators(cls):
            return "dataclasses.field", "pydantic.Field"
        return ("dataclasses.field",) if self._is_dataclass(cls) or self.is_wire(cls) else ()

    def _read(self, cls: Class) -> Declared:
        is_msgspec, is_wire = self._is_msgspec(cls), self.is_wire(cls)
        declared = Declared(options=dict(_NAMED_TUPLE_OPTIONS) if self._is_named_tuple(cls) else {})
        for base in reversed(self._constants.bases(cls)):
            if isinstance(base, str):
                if base == _MESSAGE:
                    declared.options["layout"] = "tagged"
                elif base not in _FIELDLESS_BASES:
                    self._remark(cls, f"its base {base} is not in the source: it may add fields")
            elif self._is_msgspec(base) if is_msgspec else self.has_fields(base):
                declared.inherit(self.of(base))
        if self._is_named_tuple(cls) and "typing.NamedTuple" not in self._constants.bases(cls):
            return declared  # What a named tuple's subclass annotates is no part of the tuple.
        own = dict(self._options(cls)) if self.is_struct(cls) or self._is_typed_dict(cls) else {}
        (declared.set_wire_options if is_wire else declared.set_options)(own)
        for slot in self._slots(cls):
            if is_wire and not self._is_dataclass(cls):
                self._remark(cls, "it has fields but no @dataclass, and is read as if it had")
            # A name given to a base's field outlasts a redeclaration under no rule.
            inherited = declared.slots.get(slot.attribute, replace(slot, wire_name=slot.attribute))
            renamed = _renamed(slot.attribute, declared.options.get("rename"))
            declared.slots[slot.attribute] = replace(
                slot,
                wire_name=slot.wire_name or renamed or inherited.wire_name,
                is_keyword_only=bool(own.get("kw_only")),
                may_be_absent=self._is_typed_dict(cls) and self._is_optional_key(slot, own),
                overridden=(inherited.overridden | {inherited.annotation}) - {slot.annotation},
            )
        ordered = sorted(declared.slots.values(), key=lambda slot: slot.is_keyword_only)
        declared.slots = {slot.attribute: slot for slot in ordered}
        return declared

    def _is_optional_key(self, slot: Slot, options: dict[str, Any]) -> bool:
        mark = re.search(r"\b(Not)?Required\[", str(slot.annotation))
        return bool(mark[1]) if mark else options.get("total") is False

    def _options(self, cls: Class) -> Iterator[tuple[str, Any]]:
        for keyword in cls.node.keywords:
            if keyword.arg not in (*_INHERITED, "kw_only", "family", "total", None):
                continue
            expression = cls.in_header(keyword.value)
            try:
                value: Any = _CASES.get(self._names.resolve(expression))
                value = value or self._constants.value(expression)
                options = {keyword.arg: value} if keyword.arg else dict(value)
            except (NotConstantError, TypeError, ValueError):
                taken = "its name is taken as its tag" if keyword.arg == "tag" else "it is ignored"
                self._remark(cls, f"{ast.unparse(keyword)} is only known at run time: {taken}")
                options = {"tag": True} if keyword.arg == "tag" else {}
            # None means "inherit", except for `rename`, which it turns off.
            yield from ((k, v) for k, v in options.items() if v is not None or k == "rename")

    def _slots(self, cls: Class) -> Iterator[Slot]:
        annotations: dict[str, ast.expr] = {}
        values: dict[str, ast.expr] = {}
        unconditional, is_certain = set(cls.node.body), {}
        for statement, is_fallback in statements(cls.node.body):
            match statement:
                case ast.AnnAssign(target=ast.Name(id=name), annotation=annotation, value=value):
                    annotations[name] = annotation
                    # What follows the `else` of `if TYPE_CHECKING` is what runs.
                    is_certain[name] = statement in unconditional or is_fallback
                    values |= {name: value} if value else {}
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    values[name] = value
        for name, annotation in annotations.items():
            if not self._is_marker(cls.in_body(annotation)):
                if not is_certain[name]:
                    self._remark(cls, f"{name} is under a condition, which is taken to hold")
                yield self._slot(cls, name, annotation, values.get(name))

    def _is_marker(self, annotation: Expression) -> bool:
        node = annotation.node
        head = annotation.with_node(node.value if isinstance(node, ast.Subscript) else node)
        spelling = node.value if isinstance(node, ast.Constant) else self._names.resolve(head)
        return isinstance(spelling, str) and _NOT_A_FIELD.match(spelling) is not None

    def _slot(self, cls: Class, name: str, annotation: ast.expr, value: ast.expr | None) -> Slot:
        given = {"default": cls.in_body(value)} if value else {}
        if isinstance(value, ast.Call):
            callee = self._names.resolve(cls.in_body(value.func))
            if callee in self._field_functions(cls):
                given = {each.arg or "": cls.in_body(each.value) for each in value.keywords}
                if value.args:  # pydantic takes the default by position
                    given["default"] = cls.in_body(value.args[0])
            elif callee in _FIELD_FUNCTIONS:
                self._remark(
                    cls,
                    f"msgspec does not understand {callee} in this kind of class: the default of "
                    f"{name} is the object that the call returns, which cannot be sent",
                )
        default, wire_name = given.get("default"), None
        if default is not None and self._names.resolve(default) == "msgspec.NODEFAULT":
            default = None
        try:
            naming = given.get("name") or (self._wire_name(given) if self.is_wire(cls) else None)
            wire_name = naming and self._constants.value(naming)
        except NotConstantError:
            self._remark(cls, f"the wire name of {name} is only known at run time")
        return Slot(
            attribute=name,
            wire_name=wire_name if isinstance(wire_name, str) else "",
            annotation=cls.in_body(annotation),
            default=default,
            factory=given.get("default_factory"),
        )

    def _wire_name(self, given: dict[str, Expression]) -> Expression | None:
        """Return the wire name in a field's metadata. Raises NotConstantError."""
        if "metadata" not in given:
            return None
        metadata = self._names.resolve(given["metadata"])
        if not isinstance(metadata, Expression) or not isinstance(metadata.node, ast.Dict):
            raise NotConstantError
        for key, value in zip(metadata.node.keys, metadata.node.values, strict=True):
            if key is None:
                raise NotConstantError
            if self._constants.value(metadata.with_node(key)) == WIRE_NAME:
                return metadata.with_node(value)
        return None


def _renamed(name: str, rule: object) -> str | None:
    if isinstance(rule, dict):
        return str(rule.get(name) or name)
    if callable(rule):
        return str(rule(name))
    words = [word for word in name.split("_") if word]
    lead = name[: len(name) - len(name.lstrip("_"))]
    match rule:
        case "lower" | "upper":
            return _CASES[f"str.{rule}"](name)
        case "kebab":
            return "-".join(name.strip("_").split("_"))
        case "camel":
            return lead + "".join(words[:1]) + "".join(word.title() for word in words[1:])
        case "pascal":
            return lead + "".join(word.title() for word in words)
    return None

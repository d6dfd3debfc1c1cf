"""Turns an annotation's syntax into the type that it has on the wire."""

import ast
import contextlib
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ts_wire.schema import limits
from ts_wire.schema.errors import SourceError
from ts_wire.schema.file.json_cursor import is_name
from ts_wire.schema.file.reader import is_bound, is_choice
from ts_wire.schema.model import ANY, CONSTRAINTS, HOOKED, NIL, Choice, Type, union_of
from ts_wire.schema.source.constants import ENUMS, FLAGS, Constants, NotConstantError
from ts_wire.schema.source.declarations import Declarations
from ts_wire.schema.source.names import Member, Names, parse
from ts_wire.schema.source.scopes import Class, Expression

_SPELLINGS = {
    "nil": "types.NoneType",
    "bool": "bool pydantic.StrictBool",
    "int": "int pydantic.StrictInt",
    "float": "float pydantic.StrictFloat",
    "str": "str typing.Text typing.LiteralString pydantic.StrictStr uuid.UUID decimal.Decimal "
    "datetime.date datetime.time datetime.timedelta",
    "bytes": "bytes bytearray memoryview",
    "tensor": "ts_wire.tensor.handle.TensorHandle",
    "ext": "msgspec.msgpack.Ext ts_wire.msgpack.Ext ts_wire.codec.values.Ext",
    "datetime": "datetime.datetime",
    "any": "object typing.Any msgspec.Raw",
    "list": "list typing.List typing.Sequence typing.MutableSequence typing.Collection",
    "set": "set frozenset typing.Set typing.FrozenSet typing.AbstractSet typing.MutableSet",
    "tuple": "tuple typing.Tuple",
    "dict": "dict typing.Dict typing.Mapping typing.MutableMapping collections.OrderedDict "
    "typing.OrderedDict collections.defaultdict typing.DefaultDict",
    "first": "typing.Annotated typing.Final typing.Required typing.NotRequired typing.ReadOnly",
}
_KINDS: dict[object, str] = {
    name: kind for kind, names in _SPELLINGS.items() for name in names.split()
}


class _TooLargeError(Exception):
    pass


class Annotations:
    """Resolves annotations.

    `name_of` names a class that a type refers to, and has it exported. `variants_of` gives the
    classes that a field of some struct's type may hold.
    """

    def __init__(
        self,
        names: Names,
        constants: Constants,
        declarations: Declarations,
        name_of: Callable[[Class], str],
        variants_of: Callable[[Class], list[Class]],
        has_own_tensors: bool,
    ) -> None:
        self.enums: dict[str, dict[str, Choice]] = {}
        self._names = names
        self._constants = constants
        self._declarations = declarations
        self._name_of = name_of
        self._variants_of = variants_of
        self._hooked = {} if has_own_tensors else HOOKED

    def resolve(self, annotation: Expression) -> tuple[Type, list[str]]:
        """Return the type, and the spelling of each part of it that became `any`."""
        self._unresolved: list[str] = []
        self._expanding: list[ast.expr] = []
        self._parts_left = limits.MAX_ITEMS
        try:
            return self._type(annotation, 1), list(dict.fromkeys(self._unresolved))
        except _TooLargeError:
            return ANY, [str(annotation)]

    def _unknown(self, expression: Expression) -> Type:
        self._unresolved.append(str(expression))
        return ANY

    def _type(self, given: Expression, depth: int) -> Type:
        self._spend(1)
        # The bare forms of containers add a level, as does a literal's union with nil.
        if depth >= limits.MAX_TYPE_DEPTH - 1 or len(self._expanding) > 4 * limits.MAX_TYPE_DEPTH:
            raise _TooLargeError
        meaning = self._names.resolve(given)
        meaning = meaning.value if isinstance(meaning, Member) else meaning
        if not isinstance(meaning, Expression):
            return self._applied(meaning, None, given, depth)
        if meaning.node in self._expanding:  # an alias that contains itself
            return self._unknown(given)
        self._expanding.append(meaning.node)
        type_ = self._spelled_out(meaning, depth)
        self._expanding.pop()
        return type_ or self._unknown(given)

    def _spend(self, parts: int) -> None:
        # Each step here makes three parts of the written type at most.
        self._parts_left -= 3 * parts
        if self._parts_left < 0:
            raise _TooLargeError

    def _spelled_out(self, expression: Expression, depth: int) -> Type | None:
        match expression.node:
            case ast.Name() | ast.Attribute():
                return self._type(expression, depth)
            case ast.Constant(value=None):
                return NIL
            case ast.Constant(value=str(text)):
                try:
                    (statement,) = parse(f"({text}\n)", expression.scope.path).body
                except (SourceError, ValueError):
                    return None
                if isinstance(statement, ast.Expr):
                    return self._type(expression.with_node(statement.value), depth)
            case ast.BinOp(op=ast.BitOr()):
                return self._union(
                    [expression.with_node(n) for n in _operands(expression.node)], depth
                )
            case ast.Subscript(value=head, slice=inner):
                nodes = inner.elts if isinstance(inner, ast.Tuple) else [inner]
                origin = expression.with_node(head)
                meaning = self._names.resolve(origin)
                if isinstance(meaning, Expression):  # a generic alias
                    return self._type(origin, depth)
                arguments = list(map(expression.with_node, nodes))
                return self._applied(meaning, arguments, expression, depth)
            case ast.Call(func=callee, args=arguments_, keywords=keywords):
                name = self._names.resolve(expression.with_node(callee))
                stands_for = [each.value for each in keywords if each.arg == "bound"]
                if name in ("typing.NewType", "typing.TypeAliasType"):
                    stands_for = arguments_[1:]
                elif name != "typing.TypeVar":
                    return None
                return (
                    self._type(expression.with_node(stands_for[0]), depth) if stands_for else None
                )
        return None

    def _applied(
        self, origin: object, arguments: list[Expression] | None, whole: Expression, depth: int
    ) -> Type:
        """Return the type of `origin[arguments]`, or of `origin` alone."""
        if isinstance(origin, Class):
            return self._class(origin) or self._unknown(whole)
        kind, given = _KINDS.get(origin), arguments or []

        def item(at: int) -> Type:
            return self._type(given[at], depth + 1) if at < len(given) else ANY

        match kind or origin:
            case "typing.Optional" if given:
                return union_of([self._union(given, depth), NIL])
            case "typing.Union" if given:
                return self._union(given, depth)
            case "typing.Literal" if given:
                return self._literal(given) or self._unknown(whole)
            case "first" if given and kind:
                return self._marked(self._type(given[0], depth + 1), given[1:])
            case "list" | "set" if kind:
                return Type(kind, (item(0),))
            case "dict":
                return Type("dict", (item(0), item(1)))
            case "tuple" if arguments is None or (len(given) == 2 and str(given[1]) == "..."):
                return Type("var_tuple", (item(0),))
            case "tuple":
                return Type("tuple", tuple(map(item, range(len(given)))))
            case "torch.Size":
                return HOOKED[origin]
        if kind is not None and kind != "first":
            return Type(kind)
        return self._hooked.get(origin) or self._unknown(whole)

    def _marked(self, type_: Type, marks: list[Expression]) -> Type:
        """Apply what `Annotated` says about a type."""
        for mark in marks:
            meaning = self._names.resolve(mark)
            if isinstance(meaning, str):
                if re.fullmatch(r"ts_wire\..*\.UNORDERED", meaning) and type_.kind == "list":
                    type_ = replace(type_, kind="set")
            elif not isinstance(meaning, Expression):
                self._unresolved.append(str(mark))
            elif isinstance(call := meaning.node, ast.Call) and (
                self._names.resolve(meaning.with_node(call.func)) == "msgspec.Meta"
            ):
                for each in call.keywords:
                    type_ = self._bounded(type_, each.arg, meaning.with_node(each.value))
        return type_

    def _bounded(self, type_: Type, name: str | None, bound: Expression) -> Type:
        if name is not None and name not in CONSTRAINTS.get(type_.kind, ()):
            return type_
        with contextlib.suppress(NotConstantError):
            value = self._constants.value(bound)
            if name is not None and (value is None or is_bound(name, value)):
                self._spend(1)
                return type_.constrained({name: value})
        self._unresolved.append(f"{name}={bound}" if name else f"**{bound}")
        return type_

    def _union(self, members: list[Expression], depth: int) -> Type:
        # An unset field is left out, so that member never travels.
        sent = [each for each in members if self._names.resolve(each) != "msgspec.UnsetType"]
        return union_of([self._type(each, depth + 1) for each in sent] or [NIL])

    def _literal(self, arguments: list[Expression]) -> Type | None:
        members = []
        for argument in arguments:
            meaning = self._names.resolve(argument)
            if isinstance(meaning, Expression) and isinstance(meaning.node, ast.Subscript):
                members.append(self._type(argument, 1))
                continue
            try:
                member = _type_of_value(self._constants.value(argument))
            except NotConstantError:
                return None
            self._parts_left -= 1
            if member is None or self._parts_left < 0:
                return None
            members.append(member)
        return union_of(members)

    def _class(self, cls: Class) -> Type | None:
        ancestors = self._constants.ancestors(cls)
        if self._declarations.has_fields(cls):
            variants = [Type("struct", name=self._name_of(each)) for each in self._variants_of(cls)]
            self._parts_left -= len(variants)
            return union_of(variants) if variants and self._parts_left >= 0 else None
        if ancestors & FLAGS:
            return Type("int")
        if ancestors & ENUMS:
            return self._enum(cls)
        return None

    def _enum(self, cls: Class) -> Type | None:
        try:
            members = self._constants.members(cls)
        except NotConstantError:
            return None
        if (
            not members
            or not all(map(is_choice, members.values()))
            or not all(map(is_name, members))
        ):
            return None
        name = self._name_of(cls)
        self.enums[name] = members
        return Type("enum", name=name)


def _operands(node: ast.expr) -> list[ast.expr]:
    """Flatten `a | b | c`, which nests to the left."""
    operands = []
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
        operands.append(node.right)
        node = node.left
    return [node, *reversed(operands)]


def _type_of_value(value: Any) -> Type | None:
    if value is None or isinstance(value, bool):
        return NIL if value is None else Type("bool")
    return Type("literal", values=(value,)) if is_choice(value) else None

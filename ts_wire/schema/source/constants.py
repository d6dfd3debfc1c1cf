"""Works out the values that can be read off the page: literals, and names and sums of them."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from ts_wire.codec.annotations import WIRE_NAME
from ts_wire.schema import limits
from ts_wire.schema.source.names import Member, Names
from ts_wire.schema.source.scopes import Class, Expression, statements

ENUMS = {"enum.Enum", "enum.IntEnum", "enum.StrEnum"}
FLAGS = {"enum.Flag", "enum.IntFlag"}
# What calling each type with no argument gives, as it goes on the wire.
EMPTY_VALUES: dict[object, Any] = {
    **dict.fromkeys(("list", "set", "frozenset", "tuple", "collections.deque"), ()),
    **{name: {} for name in ("dict", "collections.OrderedDict", "collections.Counter")},
    "str": "",
    "bytes": b"",
    "bytearray": b"",
    "int": 0,
    "float": 0.0,
    "bool": False,
}
_KNOWN_VALUES: dict[object, Any] = {
    "ts_wire.codec.annotations.WIRE_NAME": WIRE_NAME,
    "math.inf": float("inf"),
    "math.nan": float("nan"),
    "sys.maxsize": (1 << 63) - 1,
}
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.BitOr: operator.or_,
}
_MOST_BITS = 128
_DEEPEST = 32


class NotConstantError(Exception):
    """Only running the source would give the value."""


class Constants:
    def __init__(self, names: Names) -> None:
        self._names = names
        self._members: dict[Class, dict[str, Any] | None] = {}
        self._ancestors: dict[Class, frozenset[str]] = {}

    def value(self, expression: Expression) -> Any:
        """Return a plain value, with a tuple for any array. Raises NotConstantError."""
        return _Evaluation(self, self._names).value(expression, 0)

    def ancestors(self, cls: Class) -> frozenset[str]:
        """Return the dotted names of the classes outside the source that `cls` derives from."""
        if cls not in self._ancestors:
            self._ancestors[cls] = frozenset()  # bases that lead in a circle
            found: set[str] = set()
            for base in self.bases(cls):
                found |= self.ancestors(base) if isinstance(base, Class) else {base}
            self._ancestors[cls] = frozenset(found)
        return self._ancestors[cls]

    def bases(self, cls: Class) -> list[Class | str]:
        """Return each base, or its name if it is not a class of the source."""
        bases: list[Class | str] = []
        for node in cls.node.bases:
            meaning = self._names.resolve(cls.in_header(node))
            if isinstance(meaning, Expression) and isinstance(meaning.node, ast.Subscript):
                meaning = self._names.resolve(meaning.with_node(meaning.node.value))
            bases.append(meaning if isinstance(meaning, (Class, str)) else ast.unparse(node))
        return bases

    def members(self, cls: Class) -> dict[str, Any]:
        """Return the value of each member of an enum. Raises NotConstantError."""
        if cls not in self._members:
            self._members[cls] = None
            self._members[cls] = self._read_members(cls)
        members = self._members[cls]
        if members is None:
            raise NotConstantError
        return members

    def _read_members(self, cls: Class) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for statement, _ in statements(cls.node.body):
            match statement:
                case (
                    ast.Assign(targets=[ast.Name(id=name), *_], value=node)
                    | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as node)
                ) if not name.startswith("__") and not name[0] == "_" == name[-1]:
                    members[name] = self._member(cls, name, node, members)
                case ast.FunctionDef(name="_generate_next_value_" | "__new__"):
                    raise NotConstantError
            if len(members) > limits.MAX_ITEMS:
                raise NotConstantError
        return members

    def _member(self, cls: Class, name: str, node: ast.expr, earlier: dict[str, Any]) -> Any:
        if isinstance(node, ast.Name) and node.id in earlier:
            return earlier[node.id]
        callee = self._names.resolve(cls.in_body(node.func)) if isinstance(node, ast.Call) else None
        if callee != "enum.auto":
            return self.value(cls.in_body(node))
        ancestors = self.ancestors(cls)
        if "enum.StrEnum" in ancestors:
            return name.lower()
        numbers = [int(each) for each in earlier.values() if str(each).lstrip("-").isdecimal()]
        if ancestors & FLAGS:
            return 1 << max(numbers, default=0).bit_length()
        following = max(numbers, default=0) + 1
        return str(following) if "str" in ancestors else following


class _Evaluation:
    """One value's worth of work, bounded so that a source cannot make it endless."""

    def __init__(self, constants: Constants, names: Names) -> None:
        self._constants = constants
        self._names = names
        self._steps_left = limits.MAX_ITEMS

    def value(self, expression: Expression, depth: int) -> Any:
        self._steps_left -= 1
        if self._steps_left < 0 or depth > _DEEPEST:
            raise NotConstantError
        meaning = self._names.resolve(expression)
        if isinstance(meaning, Member):
            if self._constants.ancestors(meaning.owner) & (ENUMS | FLAGS):
                return _entry(self._constants.members(meaning.owner), meaning.name)
            return self.value(meaning.value, depth + 1)
        if not isinstance(meaning, Expression):
            return _entry(_KNOWN_VALUES, meaning)
        try:
            return self._computed(meaning, depth + 1)
        except (ArithmeticError, TypeError, ValueError):
            raise NotConstantError from None

    def _computed(self, expression: Expression, depth: int) -> Any:
        def value(node: ast.expr | None) -> Any:
            if node is None:
                raise NotConstantError
            return self.value(expression.with_node(node), depth)

        match expression.node:
            case ast.Constant(value=constant):
                return constant
            case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
                return tuple(map(value, items))
            case ast.Dict(keys=keys, values=values):
                return dict(zip(map(value, keys), map(value, values), strict=True))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -value(operand)
            case ast.BinOp(left=left, op=op, right=right):
                return _arithmetic(op, value(left), value(right))
            case ast.Call(func=callee, args=arguments, keywords=keywords):
                name = self._names.resolve(expression.with_node(callee))
                if name == "dict" and not arguments and all(each.arg for each in keywords):
                    return {each.arg: value(each.value) for each in keywords}
                if not arguments and not keywords:
                    return _entry(EMPTY_VALUES, name)
                if name == "float" and len(arguments) == 1:
                    return float(value(arguments[0]))
                if name in ("list", "tuple", "set", "frozenset") and len(arguments) == 1:
                    return tuple(value(arguments[0]))
        raise NotConstantError


def _entry(table: dict[Any, Any], key: object) -> Any:
    if key not in table:
        raise NotConstantError
    return table[key]


def _arithmetic(op: ast.operator, left: Any, right: Any) -> Any:
    if isinstance(op, ast.Add) and type(left) is type(right) and isinstance(left, (str, tuple)):
        return left + right
    is_small = all(
        type(each) in (int, float) and abs(each) < 1 << _MOST_BITS for each in (left, right)
    )
    if not is_small or (isinstance(op, (ast.Pow, ast.LShift)) and right > _MOST_BITS):
        raise NotConstantError
    return _entry(_OPERATORS, type(op))(left, right)

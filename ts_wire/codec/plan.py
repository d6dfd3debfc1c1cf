"""The plan: what a type looks like on the wire. Both back ends, and every tool, interpret it."""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field
from enum import Enum, IntEnum
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from ts_wire.codec.formats import Format

if TYPE_CHECKING:
    from ts_wire.codec.declaration import Declaration

Layout: TypeAlias = Literal["tagged", "array", "map"]
UNKNOWN_FIELDS = "unknown_fields"


class Kind(IntEnum):
    NIL = 0
    BOOL = 1
    INT = 2
    FLOAT = 3
    STR = 4
    BYTES = 5
    CHOICE = 6  # an enum or a Literal
    LIST = 7
    VAR_TUPLE = 8  # tuple[X, ...]
    TUPLE = 9
    DICT = 10
    TENSOR = 11
    STRUCT = 12  # an untagged array or a map
    TAGGED = 13
    UNION = 14
    ANY = 15
    EXT = 16  # only inside ANY
    FRAME = 17  # only inside ANY, and only when encoding


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """One type.

    Attributes:
        name: How errors spell the type.
        items: A container's item types (a dict's key and value), or a union's members.
        by_format: For each msgpack format that the type accepts, the node that reads it: the
            node itself, unless it is a union or `Any`.
        choices: A CHOICE's wire values, each with the value that it decodes to.
        enum: The class of a CHOICE that is an enum.
        declarations: A STRUCT's one class, or the classes whose variants a TAGGED node reads.
        unordered: A LIST that may be given as a set.
        holds_prompt: A LIST of token ids, which `token_arrays=True` decodes to an array.
        native: The native core's compiled form, once it has one.
    """

    kind: Kind
    name: str
    items: tuple["Node", ...] = ()
    by_format: dict[Format, "Node"] = field(default_factory=dict)
    choices: Mapping[int | str, object] = field(default_factory=dict)
    enum: type[Enum] | None = None
    declarations: tuple["Declaration", ...] = ()
    unordered: bool = False
    holds_prompt: bool = False
    native: object = None

    def accepting(self, *formats: Format) -> "Node":
        self.by_format = dict.fromkeys(formats, self)
        return self

    def find_variant(self, tag: str) -> "Declaration | None":
        for declaration in self.declarations:
            if tag in declaration.variants:
                return declaration.variants[tag]
        return None

    def __repr__(self) -> str:
        return f"<Node {self.name}>"


@dataclass(frozen=True, slots=True)
class Field:
    """One field of a struct. `name` is the wire's; `attribute` is Python's, and seldom differs."""

    name: str
    attribute: str
    node: Node
    default: Any = MISSING
    default_factory: Callable[[], Any] | None = None

    @property
    def required(self) -> bool:
        return self.default is MISSING and self.default_factory is None


@dataclass(frozen=True, slots=True, eq=False)
class Struct:
    """The fields of one class, in wire order."""

    cls: type
    tag: str
    layout: Layout
    fields: tuple[Field, ...]
    positions: Mapping[Any, int]

    @property
    def first_position(self) -> int:
        """Where in its array the first field stands: after the tag, if there is one."""
        return 1 if self.layout == "tagged" else 0


NIL = Node(Kind.NIL, "nil").accepting(Format.NIL)
BOOL = Node(Kind.BOOL, "bool").accepting(Format.BOOL)
INT = Node(Kind.INT, "int").accepting(Format.INT)
FLOAT = Node(Kind.FLOAT, "float").accepting(Format.FLOAT, Format.INT)
STR = Node(Kind.STR, "str").accepting(Format.STR)
BYTES = Node(Kind.BYTES, "bytes").accepting(Format.BIN)
EXT = Node(Kind.EXT, "ext").accepting(Format.EXT)
FRAME = Node(Kind.FRAME, "frame index")
SHAPE = Node(Kind.VAR_TUPLE, "a shape", (INT,)).accepting(Format.ARRAY)
TENSOR = Node(Kind.TENSOR, "tensor").accepting(Format.ARRAY)
TENSOR_DATA = Node(Kind.UNION, "ext type 3 or a frame index", (EXT, INT))
TENSOR_DATA.by_format = EXT.by_format | INT.by_format

ANY = Node(Kind.ANY, "any msgpack value")
# Python must hash a map's key, so an array there is a tuple and a map is refused.
ANY_KEY = Node(Kind.ANY, "a map key (any msgpack value but a map)")
ANY_LIST = Node(Kind.LIST, "list[any]", (ANY,), unordered=True).accepting(Format.ARRAY)
ANY_DICT = Node(Kind.DICT, "dict[any, any]", (ANY_KEY, ANY)).accepting(Format.MAP)
_KEY_TUPLE = Node(Kind.VAR_TUPLE, "tuple[any, ...]", (ANY_KEY,)).accepting(Format.ARRAY)
_SCALARS = FLOAT.by_format | {
    format: node for node in (NIL, BOOL, INT, STR, BYTES, EXT) for format in node.by_format
}
ANY.by_format = _SCALARS | {Format.ARRAY: ANY_LIST, Format.MAP: ANY_DICT}
ANY_KEY.by_format = _SCALARS | {Format.ARRAY: _KEY_TUPLE}

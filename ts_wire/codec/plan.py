"""The plan: what a type looks like on the wire. Both back ends, and every tool, interpret it."""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field
from enum import Enum, IntEnum
from typing import TYPE_CHECKING, Any, Final, Literal, NamedTuple, TypeAlias

from ts_wire.codec.formats import Format

if TYPE_CHECKING:
    from ts_wire.codec.constraints import Constraints
    from ts_wire.codec.declaration import Declaration

Layout: TypeAlias = Literal["tagged", "array", "map"]
UNKNOWN_FIELDS = "unknown_fields"
# The default of a TypedDict's key that need not be there.
ABSENT: Final = object()


class Style(NamedTuple):
    """Whose conventions a plan follows. A `Wire` class's own fields always follow `WIRE`.

    Attributes:
        as_msgspec: Those of `ts_wire.msgpack`: a class that the codec does not know is left to
            the hooks, where a `Wire` class would refuse to declare it.
        is_lax: msgspec's `strict=False`: "1" may be read as 1.
        is_untyped: Annotations are not looked at, and every field takes anything.
        is_hashed: The value is a map's key or a set's item, so an untyped array is a tuple.
    """

    as_msgspec: bool = False
    is_lax: bool = False
    is_untyped: bool = False
    is_hashed: bool = False


WIRE = Style()
MSGSPEC = Style(as_msgspec=True)
LAX = Style(as_msgspec=True, is_lax=True)


class Maker(Enum):
    """What made a class that has fields."""

    WIRE = "Wire"
    STRUCT = "msgspec.Struct"
    DATACLASS = "dataclass"
    ATTRS = "attrs"
    NAMED_TUPLE = "NamedTuple"
    TYPED_DICT = "TypedDict"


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
    TAGGED = 13  # an array or a map whose tag tells its class
    UNION = 14
    ANY = 15
    EXT = 16
    FRAME = 17  # only inside ANY, and only when encoding
    SET = 18
    CUSTOM = 19  # a class that is left to a program's hooks
    RAW = 20  # a value that stays encoded
    DELEGATED = 21  # a date, time, UUID or decimal, which msgspec reads and writes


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
        cls: What a SET, CUSTOM or DELEGATED decodes to. Other kinds have one if it is not their
            usual class, such as `bytearray` for BYTES or `numpy.ndarray` for a TENSOR.
        constraints: What a value must keep to, beside its type.
        base: If set, the value is read in two steps: as this plainer type, and then by `refine`.
        refine: Takes the base's value and its bytes, and returns the value or raises a Fault.
        unordered: A LIST or SET that may be given as a set.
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
    cls: Any = None
    constraints: "Constraints | None" = None
    base: "Node | None" = None
    refine: Callable[[Any, memoryview], Any] | None = None
    unordered: bool = False
    holds_prompt: bool = False
    native: object = None

    def accepting(self, *formats: Format) -> "Node":
        self.by_format = dict.fromkeys(formats, self)
        return self

    def find_variant(self, tag: str | int) -> "Declaration | None":
        for declaration in self.declarations:
            if tag in declaration.variants:
                return declaration.variants[tag]
        return None

    @property
    def only_class(self) -> "Declaration | None":
        """The one class that a struct's node names, unless it names several or a family."""
        first, *others = self.declarations
        return None if others or first.is_family else first

    @property
    def tag_format(self) -> Format:
        return Format.INT if type(self.declarations[0].wire_tag) is int else Format.STR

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
    declaration: "Declaration"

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
# Reading this one only moves past the value.
RAW = Node(Kind.RAW, "any msgpack value").accepting(*(f for f in Format if f is not Format.INVALID))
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
# What a hook gets to make a key from. That may well hold maps.
KEY_CONTENT = Node(Kind.ANY, ANY.name)
_CONTENT_TUPLE = Node(Kind.VAR_TUPLE, "tuple[any, ...]", (KEY_CONTENT,)).accepting(Format.ARRAY)
KEY_CONTENT.by_format = ANY.by_format | {Format.ARRAY: _CONTENT_TUPLE}

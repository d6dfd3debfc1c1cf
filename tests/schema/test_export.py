"""Reading declarations. msgspec, given the same text to run, is the oracle."""

import sys
import textwrap
import types

import msgspec
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.schema.support import assert_agrees
from ts_wire import schema
from ts_wire.schema.source.exporter import export_files
from ts_wire.schema.source.files import Files

PRELUDE = """
import collections.abc, dataclasses, enum, math, typing, typing as t, msgspec
from typing import *
from msgspec import Struct, Struct as S, field
"""


def exported(text):
    return export_files(
        Files("engine", contents={"m.py": (PRELUDE + textwrap.dedent(text)).encode()})
    )


def check_against_msgspec(text):
    module = sys.modules["declared"] = types.ModuleType("declared")
    try:
        exec(PRELUDE + textwrap.dedent(text), vars(module))
        result = exported(text)
        classes = [
            value
            for value in vars(module).values()
            if isinstance(value, type) and issubclass(value, msgspec.Struct)
            if value is not msgspec.Struct
        ]
        assert classes
        for cls in classes:
            assert_agrees(result, cls)
        assert result.remarks == ()
    finally:
        del sys.modules["declared"]


def test_both_spellings_of_typing():
    check_against_msgspec("""
        Ids = List[int]
        MaybeIds = Optional[Ids]
        Mode: TypeAlias = Literal["a", "b"]
        Rank = NewType("Rank", int)
        class M(S):
            a: Optional[Dict[str, List[Tuple[int, float]]]]
            b: dict[str, list[tuple[int, float]]] | None
            c: t.Union[int, str, None]
            d: MaybeIds
            e: Literal[Mode, "c"]
            f: Annotated[int, msgspec.Meta(ge=0)]
            g: "list[Later]"
            h: Tuple[int, ...]
            i: tuple
            j: list
            k: Dict
            l: Set[str]
            m: frozenset[int]
            n: collections.abc.Sequence[bytes]
            o: typing.Mapping[int, Any]
            p: Rank
            q: Final[bool]
            r: Optional["M"]
            s: Literal[-1, 2]
            skipped: ClassVar[int] = 1
            also_skipped: "typing.ClassVar[int]" = 1
            not_annotated = 2
        class Later(S):
            pass
    """)


def test_enums_and_defaults():
    check_against_msgspec("""
        LIMIT = 1 << 10
        class Counted(enum.IntEnum):
            A = enum.auto()
            B = 5
            C = enum.auto()
            ALIAS = A
            def method(self): ...
        class Named(str, enum.Enum):
            X = "x"
        class M(S):
            class Inner(enum.Enum):
                ON = 1
            a: Counted = Counted.C
            b: Named | None = Named.X
            c: Inner = Inner.ON
            d: int = LIMIT * 2 - 1
            e: float = -math.inf
            f: list[int] = []
            g: dict = field(default_factory=dict)
            h: list[str] = field(default_factory=lambda: ["x"])
            i: bytes = b"\\x00"
            j: float = msgspec.field(default=float("nan"))
            k: tuple[int, ...] = (1, 2)
            l: int = Counted.B.value
            m: set[int] = set()
    """)


def test_tags_and_renaming():
    check_against_msgspec("""
        OPTIONS = dict(array_like=True, tag=True)
        class Lowered(S, tag=str.lower, tag_field="op", rename="camel"):
            first_name: str
            last_name: str = field(name="family")
        class Child(Lowered, rename={"x_y": "XY"}):
            x_y: int
        class Untagged(Lowered, tag=False):
            pass
        class TaggedAgain(Untagged, tag_field="kind"):
            pass
        class Spread(S, **OPTIONS):
            a: int
        class Numbered(S, tag=3, array_like=True, forbid_unknown_fields=True):
            pass
        class Mixin:
            not_a_field: int = 0
        class Mixed(Mixin, Spread):
            b: int
    """)


def test_diamond():
    check_against_msgspec("""
        class Top(S):
            a: str = "x"
        class Left(Top):
            pass
        class Right(Top):
            a: float = 1.5
        class Bottom(Left, Right):
            pass
    """)


OPTIONS = {
    "kw_only": [True, False],
    "array_like": [True, False],
    "tag": [True, False, None, "fixed", 4],
    "tag_field": ["kind", None],
    "rename": ["camel", "pascal", "kebab", "upper", None, {"a_b": "AB"}],
    "forbid_unknown_fields": [True, False],
    "omit_defaults": [True, False],
}
FIELDS = st.dictionaries(
    st.sampled_from(["a_b", "c", "_d_e", "f1_g2"]),
    st.sampled_from(["int", "str = 'x'", "int = 1", "float = field(default=1.5, name='n')"]),
    max_size=3,
)


@st.composite
def hierarchies(draw):
    lines = []
    for number in range(draw(st.integers(2, 5))):
        earlier = [f"C{each}" for each in range(number)] or ["S"]
        bases = sorted(draw(st.sets(st.sampled_from(earlier), min_size=1, max_size=2)))[::-1]
        chosen = {key: st.sampled_from(values) for key, values in OPTIONS.items()}
        options = draw(st.fixed_dictionaries({}, optional=chosen))
        header = ", ".join([*bases, *(f"{key}={value!r}" for key, value in options.items())])
        body = [f"    {name}: {rest}" for name, rest in draw(FIELDS).items()]
        statement = [f"class C{number}({header}):", *body, "    pass"]
        try:
            exec("\n".join([PRELUDE, *lines, *statement]), {})
        except (TypeError, ValueError):
            statement = [f"class C{number}(S): pass"]
        lines += statement
    assume(len(lines) > 4)
    return "\n".join(lines)


@settings(max_examples=100)
@given(hierarchies())
def test_inheritance_follows_msgspec(text):
    check_against_msgspec(text)


def test_dataclasses_and_named_tuples_inside_a_struct():
    result = exported("""
        @dataclasses.dataclass(frozen=True)
        class Settings:
            size: int = 1
        class Span(NamedTuple):
            start: int
        class Loose(TypedDict):
            key: int
        class M(S):
            a: Settings
            b: Span
            c: Loose
            d: Union[int, msgspec.UnsetType] = msgspec.UNSET
            e: Literal["x", None] = None
    """)
    assert [(name, each.layout) for name, each in result.messages.items()] == [
        ("M", "map"),
        ("Settings", "map"),
        ("Span", "array"),
        ("Loose", "map"),
    ]
    types_ = [str(each.type) for each in result.messages["M"].fields]
    assert types_ == ["Settings", "Span", "Loose", "int", "'x' or nil"]


@pytest.mark.parametrize(
    ("annotation", "type_", "unresolved"),
    [
        ("Missing", "any", "Missing"),
        ("list[Optional[pathlib.Path]]", "list[any]", "pathlib.Path"),
        ("make_type()", "any", "make_type()"),
        ("'no such thing'", "any", "'no such thing'"),
        ("Loop", "any", "Loop"),
        ("Tree", "list[any]", "Tree"),
        ("Bomb20", "any", "Bomb20"),
        ("Floats", "any", "Floats"),
    ],
)
def test_unresolved_type_becomes_any_with_a_remark(annotation, type_, unresolved):
    bombs = "; ".join(f"Bomb{n + 1} = tuple[Bomb{n}, Bomb{n}, Bomb{n}]" for n in range(20))
    result = exported(f"""
        Loop = Again; Again = Loop; Tree = list["Tree"]; Bomb0 = int; {bombs}
        class Floats(enum.Enum):
            HALF = 0.5
        class M(S):
            a: {annotation}
    """)
    (only,) = result.messages["M"].fields
    assert (str(only.type), only.unresolved) == (type_, (unresolved,))
    assert result.remarks == (f"M.a: cannot resolve {unresolved}, so it is {type_} (m.py:10)",)


@pytest.mark.parametrize(
    "default", ["time.time()", "9**9**9", "1 << 10**12", "'x' * 10**12", "1 / 0", "2**64", "..."]
)
def test_a_default_that_needs_running_is_kept_as_text(default):
    (only,) = exported(f"class M(S):\n a: int = {default}").messages["M"].fields
    assert not only.required
    assert only.computed_default.replace(" ", "") == default.replace(" ", "")


def test_what_changes_the_layout_unseen_gets_a_remark():
    result = exported("""
        from elsewhere import Base
        class M(Base, S, tag=lambda name: name[:3]):
            pass
    """)
    assert "elsewhere.Base is not in the source" in result.remarks[0]
    assert "tag=lambda name: name[:3] is only known at run time" in result.remarks[1]


def test_requests_get_their_replies_and_directions():
    result = exported("""
        class Shared(S): pass
        class LoadReqInput(S): pass
        LoadReqOutput = Shared
        class PingReq(S): pass
        class PingReqOutput(S): pass
    """)
    assert {name: (each.direction, each.reply) for name, each in result.messages.items()} == {
        "Shared": (None, None),
        "LoadReqInput": ("to_engine", "Shared"),
        "PingReq": ("to_engine", "PingReqOutput"),
        "PingReqOutput": ("from_engine", None),
    }


def test_bases_in_a_circle_end():
    with pytest.raises(schema.SourceError, match="declares no msgspec Struct"):
        exported("class Struct(B): pass\nclass B(Struct): pass")


SCORES = """
class Scores(NamedTuple):
    ids: list[int]
    {}
class Out(S, array_like=True, tag=True):
    scores: Scores
"""


def run(text):
    namespace = {"__name__": __name__}
    exec(PRELUDE + textwrap.dedent(text), namespace)
    return types.SimpleNamespace(**namespace)


def test_field_appended_to_a_named_tuple_is_breaking():
    old, new = SCORES.format(""), SCORES.format("extra: int = 0")
    sender = run(new)
    payload = msgspec.msgpack.encode(sender.Out(sender.Scores([1])))
    with pytest.raises(msgspec.ValidationError):
        msgspec.msgpack.decode(payload, type=run(old).Out)
    for pair in (old, new), (new, old):
        (finding,) = schema.compare(*map(exported, pair))
        assert (finding.rule, finding.field) == ("appended-field-refused", "extra")
        assert finding.breaking


def test_subclass_of_a_named_tuple_adds_no_field():
    text = SCORES.format("") + "class More(Scores):\n x: int = 0\nclass M(S):\n more: More"
    assert [each.name for each in exported(text).messages["More"].fields] == ["ids"]
    assert run(text).More._fields == ("ids",)


@pytest.mark.parametrize(
    ("head", "function", "is_understood"),
    [
        ("class M(S)", "msgspec.field", True),
        ("class M(S)", "dataclasses.field", False),
        ("@dataclasses.dataclass\nclass M", "dataclasses.field", True),
        ("@dataclasses.dataclass\nclass M", "msgspec.field", False),
        ("class M(NamedTuple)", "dataclasses.field", False),
    ],
)
def test_field_function_of_another_library_gets_a_remark(head, function, is_understood):
    text = f"{head}:\n a: list[int] = {function}(default_factory=list)\nclass Out(S):\n m: M"
    result = exported(text)
    (only,) = result.messages["M"].fields
    assert (run(text).M().a == []) is is_understood
    if is_understood:
        assert (only.default, result.remarks) == ([], ())
    else:
        assert only.computed_default == f"{function}(default_factory=list)"
        assert f"msgspec does not understand {function}" in result.remarks[0]


def test_dataclass_that_travels_alone_is_exported():
    result = exported("""
        class M(S): pass
        @dataclasses.dataclass
        class Hello:
            rank: int
        @dataclasses.dataclass
        class Settings:
            size: int
        def greet(data):
            return msgspec.msgpack.decode(data, type=Hello)
    """)
    assert list(result.messages) == ["M", "Hello"]


def test_what_a_type_checker_sees_wins_over_its_stand_in():
    result = exported("""
        if TYPE_CHECKING:
            Ids = list[int]
        else:
            Ids = object
        class M(S):
            ids: Ids
    """)
    assert str(result.messages["M"].fields[0].type) == "list[int]"

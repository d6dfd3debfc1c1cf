"""Each rule of `compare`, from each side."""

import json
import re

import pytest

import ts_wire
from tests.schema.support import described, field, struct
from tests.support import CAPTURES, ROOT, from_hex, json_lines
from ts_wire import schema
from ts_wire.schema.comparison.findings import RULES

A, B, C = field("a"), field("b"), field("c")
OPTIONAL = field("z", default=0)
NULLABLE = {"union": ["int", "nil"]}


def found(base, other):
    return sorted((each.rule, each.field) for each in schema.compare(base, other))


def one(message, **sections):
    return described({"M": message}, **sections)


def with_enum(**members):
    return one(struct(field("a", {"enum": "E"})), enums={"E": members})


def with_reply(reply):
    return described({"M": struct(reply=reply), "R": struct(), "S": struct()})


def omitting(*fields):
    return one(struct(*fields, layout="map", omits_defaults=True))


# A rule, two descriptions, and the fields that it names.
CASES = [
    ("layout-changed", one(struct(A)), one(struct(A, layout="map")), [None]),
    ("layout-changed", one(struct(A)), one(struct(A, layout="array")), [None]),
    ("layout-changed", one(struct(A)), one(struct(A, tag="m")), [None]),
    ("field-moved", one(struct(A, B, C)), one(struct(C, B, A)), ["a", "c"]),
    ("field-retyped", one(struct(A)), one(struct(field("a", "str"))), ["a"]),
    ("field-retyped", with_enum(X=1), with_enum(X=1, Y=2), ["a"]),
    ("appended-field-ignored", one(struct(A)), one(struct(A, OPTIONAL)), ["z"]),
    ("appended-field-refused", one(struct(refuses_unknown=True)), one(struct(OPTIONAL)), ["z"]),
    ("enum-value-changed", with_enum(X=1, Y=2), with_enum(X=2, Y=1), ["a"]),
    ("reply-changed", with_reply("R"), with_reply("S"), [None]),
    ("default-changed", one(struct(OPTIONAL)), one(struct(field("z", default=1))), ["z"]),
    ("default-changed", one(struct(OPTIONAL)), one(struct(field("z", default=False))), ["z"]),
    ("default-changed", one(struct(OPTIONAL)), one(struct(field("z"))), ["z"]),
    ("omitted-field-misread", omitting(OPTIONAL), omitting(field("z", default=1)), ["z"]),
    ("omitted-field-misread", omitting(OPTIONAL), one(struct(field("z"), layout="map")), ["z"]),
    (
        "omitted-field-misread",
        omitting(field("z", computed_default="UNSET")),
        omitting(field("z")),
        ["z"],
    ),
    ("message-on-one-side", one(struct()), described({}), [None]),
    ("type-unresolved", one(struct(A)), one(struct(field("a", "any", unresolved=["X"]))), ["a"]),
]
ONE_SIDED = {"field-inserted", "field-removed", "field-replaced", "required-field-appended"}


@pytest.mark.parametrize(("rule", "base", "other", "fields"), CASES, ids=[c[0] for c in CASES])
def test_rule_is_found_from_either_side(rule, base, other, fields):
    assert found(base, other) == found(other, base) == [(rule, name) for name in fields]


def test_every_rule_has_a_test_and_a_row_in_the_docs():
    assert {case[0] for case in CASES} | ONE_SIDED == set(RULES)
    page = (ROOT / "docs" / "evolving.md").read_text("utf-8")
    rows = re.findall(r"^\| `([a-z-]+)` \| (breaking|remark) \|", page, re.M)
    assert {rule: kind == "breaking" for rule, kind in rows} == RULES


def test_field_inserted_and_field_removed():
    short, long = one(struct(A, B)), one(struct(A, OPTIONAL, B))
    assert found(short, long) == [("field-inserted", "z"), ("field-moved", "b")]
    assert found(long, short) == [("field-moved", "b"), ("field-removed", "z")]


@pytest.mark.parametrize("layout", ["tagged", "array", "map"])
def test_required_field_appended(layout):
    short, long = one(struct(A, layout=layout)), one(struct(A, B, layout=layout))
    assert found(short, long) == [("required-field-appended", "b")]
    assert found(long, short) == [("field-removed", "b")]


def test_field_replaced():
    assert found(one(struct(A, B)), one(struct(A, C))) == [("field-replaced", "b")]


@pytest.mark.parametrize(
    ("message", "name"), [("InitWeightsUpdateGroupReqInput", "backend"), ("ReadyMessage", "local")]
)
def test_losing_a_released_field_is_a_removal_though_it_has_a_default(message, name):
    data = json.loads(schema.current().dumps())
    fields = data["messages"][message]["fields"]
    fields[:] = [each for each in fields if each["name"] != name]
    assert found(schema.current(), schema.loads(json.dumps(data))) == [("field-removed", name)]


def test_a_map_has_no_order():
    base, other = one(struct(A, B, layout="map")), one(struct(OPTIONAL, B, A, layout="map"))
    assert found(base, other) == [("appended-field-ignored", "z")]


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        ("int", NULLABLE),
        ("int", "float"),
        ("int", "any"),
        ({"literal": ["a"]}, "str"),
        ({"list": "int"}, {"list": NULLABLE}),
        ({"tuple": ["int", "int"]}, {"list": "int"}),
        ({"dict": ["str", "int"]}, {"dict": ["any", "int"]}),
    ],
)
def test_retyping_says_which_side_refuses(narrow, wide):
    old, new = (
        one(struct(field("a", narrow)), name="old"),
        one(struct(field("a", wide)), name="new"),
    )
    for pair in (old, new), (new, old):
        (finding,) = schema.compare(*pair)
        assert finding.breaking
        assert finding.consequence.endswith("old refuses values that new may send")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"list": "int"}, {"set": "int"}),
        ({"list": "int"}, {"var_tuple": "int"}),
        (NULLABLE, {"union": ["nil", "int"]}),
        ({"literal": [2, 1]}, {"enum": "E"}),
    ],
)
def test_spellings_of_one_wire_type_are_alike(first, second):
    sides = [one(struct(field("a", t)), enums={"E": {"X": 1, "Y": 2}}) for t in (first, second)]
    assert found(*sides) == []


def test_an_unresolved_part_hides_no_change_around_it():
    vague = one(struct(field("a", {"list": "any"}, unresolved=["X"])))
    assert found(one(struct(A)), vague) == [("field-retyped", "a")]


def test_structs_are_paired_by_what_travels():
    def version(outer, inner, *fields):
        holder = struct(field("part", {"list": {"struct": inner}}), tag="t")
        return described({outer: holder, inner: struct(*fields, layout="array")})

    base = version("Old", "OldPart", A, B)
    assert found(base, version("New", "NewPart", A, B)) == []
    moved = schema.compare(base, version("New", "NewPart", B, A))
    assert [(each.message, each.field) for each in moved] == [("OldPart", "a"), ("OldPart", "b")]


def test_holding_another_struct_is_a_retyping():
    parts = {"P": struct(A, layout="array"), "Q": struct(B, layout="array")}
    base, other = (described({"M": struct(field("a", {"struct": n})), **parts}) for n in "PQ")
    assert found(base, other) == [("field-retyped", "a")]


COLUMNS = [each.name for each in schema.current().messages["BatchTokenIDOutSlim"].fields]
REPLY = ["call_id", "success", "message", "engine_index"]


def registered(columns=(), **layouts):
    capabilities = ts_wire.WireCapabilities(wire_revision=1, output_columns=list(columns))
    registration = ts_wire.EngineCoreReadyResponse(
        capabilities=capabilities, positional_layouts=layouts
    )
    return schema.compare_registration(registration)


def test_registrations_that_agree_give_nothing():
    assert registered(COLUMNS, ControlReplySlim=REPLY) == registered() == []
    captured = [
        ts_wire.EngineCoreReadyResponse.decode(frames[0])
        for path in CAPTURES.glob("*.jsonl")
        for line in json_lines(path)
        if b"max_model_len" in (frames := from_hex(line["frames"]))[0]
    ]
    assert len(captured) == 5
    assert not any(map(schema.compare_registration, captured))


def test_registration_with_other_columns_or_layouts():
    swapped = [*COLUMNS[:3], COLUMNS[4], COLUMNS[3], *COLUMNS[5:], "novel"]
    findings = registered(swapped, ControlReplySlim=REPLY[:1], Novel=["a"])
    assert [(each.rule, each.field) for each in findings if each.breaking] == [
        ("field-removed", "success"),
        ("field-moved", "prompt_tokens"),
        ("field-moved", "completion_tokens"),
    ]
    assert {"novel", None} <= {each.field for each in findings if not each.breaking}


def test_registration_with_a_repeated_column():
    assert any(each.breaking for each in registered([*COLUMNS[:4], *COLUMNS[3:]]))


def test_names_from_a_registration_stay_text():
    findings = registered(["\x1b[2J", "x" * 10_000, ""], **{"\n": ["\x07"]})
    assert findings
    assert all(str(each).isprintable() and len(str(each)) < 500 for each in findings)


def bounded(type_, **bounds):
    return {"constrained": [type_, bounds]}


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        (bounded("int", ge=0), "int"),
        (bounded("int", gt=0), bounded("int", ge=0)),
        (bounded("float", lt=1), bounded("float", le=1)),
        (bounded("int", ge=1, le=9), bounded("float", gt=0.5)),
        (bounded("int", multiple_of=4), bounded("int", multiple_of=2)),
        (bounded("str", pattern="^a"), "str"),
        ({"literal": [2, 4]}, bounded("int", gt=1, multiple_of=2)),
        ({"tuple": ["int", "int"]}, bounded({"list": "int"}, min_length=2)),
        ({"list": bounded("bytes", max_length=4)}, {"list": bounded("bytes", max_length=5)}),
    ],
)
def test_a_tighter_constraint_refuses_what_the_other_side_sends(narrow, wide):
    tight, loose = (one(struct(field("a", type_))) for type_ in (narrow, wide))
    (finding,) = schema.compare(tight, loose)
    assert "test (base) refuses values that test (other) may send" in finding.consequence
    assert schema.loads(tight.dumps()) == tight


def test_two_spellings_of_one_constraint_are_alike():
    above, from_one = (one(struct(field("a", bounded("int", **b)))) for b in ({"gt": 0}, {"ge": 1}))
    assert schema.compare(above, from_one) == []


def test_a_file_has_the_oldest_version_that_holds_it():
    newer = [
        omitting(A),
        one(struct(field("a", bounded("int", ge=0)))),
        one(struct(field("a", "ext"))),
    ]
    versions = [json.loads(each.dumps())["ts_wire_schema"] for each in (one(struct(A)), *newer)]
    assert versions == [1, 2, 2, 2]

"""Small sources and descriptions, and what msgspec itself says about a class."""

import json
import textwrap

import msgspec
from msgspec import inspect as mi

from ts_wire import schema
from ts_wire.codec.json_form import to_json
from ts_wire.schema.model import Type, union_of


def write_tree(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(textwrap.dedent(text), encoding="utf-8")
    return root


def document(messages, **sections):
    return {"ts_wire_schema": 1, "name": "test", "messages": messages, **sections}


def described(messages, **sections):
    return schema.loads(json.dumps(document(messages, **sections)))


def struct(*fields, layout="tagged", **options):
    return {"layout": layout, "fields": list(fields), **options}


def field(name, type_="int", **options):
    return {"name": name, "type": type_, **options}


_SIMPLE = {
    mi.AnyType: "any",
    mi.NoneType: "nil",
    mi.BoolType: "bool",
    mi.IntType: "int",
    mi.FloatType: "float",
    mi.StrType: "str",
    mi.BytesType: "bytes",
}
_SEQUENCES = {
    mi.ListType: "list",
    mi.SetType: "set",
    mi.FrozenSetType: "set",
    mi.VarTupleType: "var_tuple",
}


def _type(info):
    if type(info) in _SIMPLE:
        return Type(_SIMPLE[type(info)]).constrained(msgspec.structs.asdict(info))
    if type(info) in _SEQUENCES:
        return Type(_SEQUENCES[type(info)], (_type(info.item_type),))
    match info:
        case mi.Metadata():
            return _type(info.type)
        case mi.TupleType():
            return Type("tuple", tuple(map(_type, info.item_types)))
        case mi.DictType():
            return Type("dict", (_type(info.key_type), _type(info.value_type)))
        case mi.UnionType():
            return union_of(map(_type, info.types))
        case mi.LiteralType():
            return Type("literal", values=info.values)
        case mi.EnumType():
            return Type("enum", name=info.cls.__qualname__)
        case mi.CustomType():
            return Type({"Tensor": "tensor", "dtype": "str"}[info.cls.__name__])
    return Type("struct", name=info.cls.__qualname__)


def _unordered(type_):
    """msgspec sorts a literal's values, and typing's cache reorders unions."""
    items = list(map(_unordered, type_.items))
    items = sorted(items, key=repr) if type_.kind == "union" else items
    return type_.kind, type_.name, items, sorted(type_.values, key=repr), type_.constraints


def _default(info):
    value = info.default if info.default_factory is msgspec.NODEFAULT else info.default_factory()
    return to_json(list(value) if isinstance(value, (set, frozenset)) else value)


def assert_agrees(exported, cls):
    """Check an export's layout, tag, order, types and defaults against the imported class."""
    info, ours = mi.type_info(cls), exported.messages[cls.__qualname__]
    layout = "map" if not info.array_like else "array" if info.tag is None else "tagged"
    assert (ours.layout, ours.tag) == (layout, info.tag)
    assert ours.tag_field == (info.tag_field if layout == "map" else None)
    assert ours.omits_defaults == (cls.__struct_config__.omit_defaults and layout == "map")
    assert ours.refuses_unknown == info.forbid_unknown_fields
    assert [(f.name, _unordered(f.type), f.required, f.default) for f in ours.fields] == [
        (
            f.encode_name if layout == "map" else f.name,
            _unordered(_type(f.type)),
            f.required,
            None if f.required else _default(f),
        )
        for f in info.fields
    ]
    for each in info.fields:
        for member in getattr(each.type, "types", [each.type]):
            if isinstance(member, mi.EnumType):
                values = {name: item.value for name, item in member.cls.__members__.items()}
                assert exported.enums[member.cls.__qualname__] == values

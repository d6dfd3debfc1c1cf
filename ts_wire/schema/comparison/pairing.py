"""Decides which struct of one description is which of another."""

from collections.abc import Iterator

from ts_wire.schema.model import Description, StructSpec


def pair_structs(base: Description, other: Description) -> dict[str, str]:
    """Return `other`'s name for each struct of `base` that it has.

    A tag decides, since it travels. Then a name does, and then standing in the same field: the
    name of an untagged struct is not on the wire. So does being the one struct that was asked for.
    """
    pairs: dict[str, str] = {}
    taken: set[str] = set()
    queue: list[tuple[StructSpec, StructSpec]] = []

    def pair(ours: StructSpec, theirs: StructSpec | None) -> None:
        if theirs is not None and ours.name not in pairs and theirs.name not in taken:
            pairs[ours.name] = theirs.name
            taken.add(theirs.name)
            queue.append((ours, theirs))

    by_tag = {(each.layout, each.tag): each for each in reversed(list(other.messages.values()))}
    for struct in base.messages.values():
        namesake = other.messages.get(struct.name)
        if namesake is not None and namesake.tag == struct.tag:
            pair(struct, namesake)
    for struct in base.messages.values():
        if struct.tag is not None:
            pair(struct, by_tag.get((struct.layout, struct.tag)))
    for struct in base.messages.values():
        pair(struct, other.messages.get(struct.name))
    for struct in base.messages.values():
        pair(struct, other.find(struct.name))
    if base.root is not None or other.root is not None:
        our_root, their_root = _root(base), _root(other)
        if our_root is not None:
            pair(our_root, their_root)
    for ours, theirs in queue:
        for our_name, their_name in _nested_pairs(ours, theirs):
            if base.messages[our_name].tag is None and other.messages[their_name].tag is None:
                pair(base.messages[our_name], other.messages[their_name])
    return pairs


def _root(schema: Description) -> StructSpec | None:
    """Return the struct that was asked for, or else the only one that no other holds."""
    held = {
        part.name
        for struct in schema.messages.values()
        for field in struct.fields
        for part in field.type.parts()
        if part.kind == "struct" and part.name != struct.name
    }
    roots = [schema.root] if schema.root else list(schema.messages.keys() - held)
    return schema.messages[roots[0]] if len(roots) == 1 else None


def _nested_pairs(ours: StructSpec, theirs: StructSpec) -> Iterator[tuple[str, str]]:
    their_types = {field.name: field.type for field in theirs.fields}
    for field in ours.fields:
        if field.name in their_types:
            our_names, their_names = (
                [part.name for part in type_.parts() if part.kind == "struct"]
                for type_ in (field.type, their_types[field.name])
            )
            yield from zip(our_names, their_names, strict=False)

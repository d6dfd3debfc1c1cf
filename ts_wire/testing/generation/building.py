"""Builds an instance from made-up values, though its class may refuse some in `__post_init__`.

If it does, building starts again from the defaults, with plainer required values until the class
accepts them. Then each made-up value is put in, and stays if the class still accepts.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from ts_wire.codec import structs
from ts_wire.codec.faults import Fault
from ts_wire.codec.plan import Field, Struct
from ts_wire.testing.generation.choices import ATTEMPTS, Choices


def accepted_instance(
    choices: Choices,
    struct: Struct,
    made: Mapping[str, Any],
    given: Mapping[str, Any],
    plainer: Callable[[Field], Any],
) -> Any:
    """Return an instance with all of the `given` values, and as many `made` ones as it takes."""
    with contextlib.suppress(Fault):
        return _built(struct, {**made, **given})
    made = {name: value for name, value in made.items() if name not in given}
    required = [each for each in struct.fields if each.required and each.attribute in made]
    kept = {each.attribute: made[each.attribute] for each in required} | dict(given)
    for _ in range(ATTEMPTS):
        try:
            instance = _built(struct, kept)
        except Fault as fault:
            refusal = str(fault)
            kept |= {each.attribute: plainer(each) for each in required}
            continue
        for name, value in made.items():
            with contextlib.suppress(Fault):
                instance = _built(struct, kept | {name: value})
                kept[name] = value
        return instance
    choices.give_up(f"found no values that {struct.cls.__name__} accepts: {refusal}")


def _built(struct: Struct, values: Mapping[str, Any]) -> Any:
    """Any error is a refusal here, even the failed `assert` that a decoder would let through."""
    try:
        ordered = [
            values[each.attribute] if each.attribute in values else structs.default_of(each)
            for each in struct.fields
        ]
        return structs.build(struct, [*ordered, None])
    except (Fault, RecursionError, MemoryError):
        raise
    except Exception as error:
        raise Fault(f"it raised {error!r}") from error

"""Print a seeded corpus as JSON lines, for testing an implementation in another language.

Each line has a name, the type to decode as and its frames in hex. A valid one also has the value,
as `inspect --json` prints it, and under `rewritten` what encoding that gives, if not the same
frames. A damaged one has an error instead. A seed gives the same lines on every machine.
"""

import argparse
import contextlib
import json
import sys
from typing import Any, NamedTuple

from ts_wire import DecodeError, Wire, WireError
from ts_wire.cli import inputs, status
from ts_wire.cli.sources import schema_of
from ts_wire.codec import backends, payloads, plan
from ts_wire.codec.annotations import struct_of
from ts_wire.codec.declaration import Declaration
from ts_wire.codec.faults import Fault, nearest
from ts_wire.codec.json_form import to_json
from ts_wire.codec.limits import DEFAULT_LIMITS
from ts_wire.codec.options import DecodeOptions
from ts_wire.messages.catalog import STRUCTS
from ts_wire.schema.describe import declarations_by_name
from ts_wire.schema.references import import_reference, is_reference, messages_of
from ts_wire.schema.render.classes import class_tags
from ts_wire.testing.generation.choices import Choices, GaveUpError, SeededChoices
from ts_wire.testing.generation.damage import damage
from ts_wire.testing.generation.encodings import vary
from ts_wire.testing.generation.sensible import SensibleValues
from ts_wire.testing.generation.values import Values
from ts_wire.testing.generation.writing import as_msgspec, is_wire
from ts_wire.text import quoted
from ts_wire.wording import printable

EXAMPLES = """\
examples:
  ts-wire sample --count 1000 --seed 7 > corpus.jsonl
  ts-wire sample --type BatchTokenIDOutSlim --sensible
  ts-wire sample --encoding damaged
  ts-wire sample --schema engine.messages:Request --count 100
"""


class _Subject(NamedTuple):
    """A class to make instances of, and the class that `inspect` would read them with."""

    made: Declaration
    read_as: type[Wire]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument("--count", type=int, help="lines to print (default: one for each type)")
    parser.add_argument(
        "--type", action="append", metavar="NAME", help="only this struct; may be repeated"
    )
    inputs.add_schema_option(parser)
    parser.add_argument(
        "--sensible", action="store_true", help="equal columns and values in range, not extremes"
    )
    parser.add_argument(
        "--encoding",
        choices=("canonical", "varied", "damaged"),
        default="canonical",
        help="as the engine writes it (default), in other valid ways, or broken",
    )


def run(arguments: argparse.Namespace) -> int:
    if min(arguments.count or 0, arguments.seed) < 0:
        raise status.UsageError("--count and --seed cannot be negative")
    try:
        subjects, usual = _subjects(arguments.schema)
    except WireError as error:
        raise status.UsageError(printable(str(error))) from None
    names = arguments.type or usual
    for name in names:
        if name not in subjects:
            hint = "; give it as --schema" if ":" in name else nearest(name, subjects)
            raise status.UsageError(f"unknown type {quoted(name)}{hint}")
    if not names:
        raise status.UsageError(f"{printable(arguments.schema)} has no messages")
    choices = SeededChoices(arguments.seed)
    for number in range(len(names) if arguments.count is None else arguments.count):
        name = names[number % len(names)]
        try:
            # A program's classes may print or log as they are built.
            with contextlib.redirect_stdout(sys.stderr):
                message = _message(choices, subjects[name].made, arguments.sensible)
                case = _case(choices, message, subjects[name], arguments.encoding)
        except WireError as error:
            raise status.UsageError(printable(f"cannot sample {name}: {error}")) from None
        print(json.dumps({"name": f"{name} sample {number}", "type": name} | case))
    return status.FINE


def _subjects(source: str | None) -> tuple[dict[str, _Subject], list[str]]:
    """Return every struct by the name that `--type` takes, and those to sample without it."""
    built = STRUCTS if source is None else (described := schema_of(source)).classes()
    if source is None or not is_reference(source):
        subjects = {name: _Subject(cls.__wire__, cls) for name, cls in built.items()}
        # A class may stand under both its tag and its name.
        return subjects, list({cls: name for name, cls in built.items()}.values())
    roots, tags = messages_of(*import_reference(source)), class_tags(described)
    subjects = {}
    for name, declaration in declarations_by_name(roots).items():
        name = name if name in built else tags[name]
        subjects[name] = _Subject(declaration, built[name])
    return subjects, list(subjects)[: len(roots)]


def _message(choices: Choices, declaration: Declaration, sensible: bool) -> Any:
    values = (SensibleValues if sensible else Values)(declaration.maker is plan.Maker.WIRE)
    # A class inside it may refuse every value that is tried, and another try may leave it out.
    for _ in range(3):
        with contextlib.suppress(GaveUpError):
            return values.instance(choices, struct_of(declaration), {})
    return values.instance(choices, struct_of(declaration), {})


def _case(choices: Choices, message: Any, subject: _Subject, encoding: str) -> dict[str, Any]:
    frames: list[Any]
    if encoding != "canonical":
        frames = vary(choices, message)
    else:
        frames = message.encode_frames() if is_wire(message) else [as_msgspec(message)]
    while encoding == "damaged":
        broken = damage(choices, frames)
        try:
            subject.read_as.decode_frames(broken)
        except DecodeError as error:
            if _is_refused_by_its_class(subject.made, broken):
                return {"frames": [frame.hex() for frame in broken], "error": str(error)}
    decoded = subject.read_as.decode_frames(frames)
    case = {"frames": [frame.hex() for frame in frames], "value": to_json(decoded)}
    rewritten = [frame.hex() for frame in decoded.encode_frames()]
    return case if rewritten == case["frames"] else case | {"rewritten": rewritten}


def _is_refused_by_its_class(declaration: Declaration, frames: list[bytes]) -> bool:
    """msgspec passes over some faults that a `Wire` class refuses, as in a field that it skips."""
    try:
        if declaration.maker is plan.Maker.WIRE:
            payloads.decode_frames(backends.active, declaration.node, frames, DEFAULT_LIMITS)
        else:
            options = DecodeOptions(only_checks=True)
            node = declaration.node
            payloads.decode_payload(
                backends.active, node, frames[0], None, DEFAULT_LIMITS, options=options
            )
    except (DecodeError, Fault):
        return True
    return False

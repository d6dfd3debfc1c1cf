"""Print a seeded corpus as JSON lines, for testing an implementation in another language.

Each line has a name, the type to decode as and its frames in hex. A valid one also has the value,
as `inspect --json` prints it, and under `rewritten` what encoding that gives, if not the same
frames. A damaged one has an error instead. A seed gives the same lines on every machine.
"""

import argparse
import json
from typing import Any

from ts_wire import DecodeError, Wire
from ts_wire.cli import status
from ts_wire.codec.annotations import struct_of
from ts_wire.codec.faults import nearest
from ts_wire.codec.json_form import to_json
from ts_wire.messages.catalog import STRUCTS
from ts_wire.testing.generation.choices import Choices, SeededChoices
from ts_wire.testing.generation.damage import damage
from ts_wire.testing.generation.encodings import vary
from ts_wire.testing.generation.sensible import SensibleValues
from ts_wire.testing.generation.values import Values
from ts_wire.text import quoted

EXAMPLES = """\
examples:
  ts-wire sample --count 1000 --seed 7 > corpus.jsonl
  ts-wire sample --type BatchTokenIDOutSlim --sensible
  ts-wire sample --encoding damaged
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument("--count", type=int, help="lines to print (default: one for each type)")
    parser.add_argument(
        "--type", action="append", metavar="NAME", help="only this struct; may be repeated"
    )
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
    names = arguments.type or list(STRUCTS)
    for name in names:
        if name not in STRUCTS:
            raise status.UsageError(f"unknown type {quoted(name)}{nearest(name, STRUCTS)}")
    count = len(names) if arguments.count is None else arguments.count
    if count < 0 or arguments.seed < 0:
        raise status.UsageError("--count and --seed cannot be negative")
    choices = SeededChoices(arguments.seed)
    values = SensibleValues() if arguments.sensible else Values()
    for number in range(count):
        name = names[number % len(names)]
        message = values.instance(choices, struct_of(STRUCTS[name].__wire__), {})
        line = {"name": f"{name} sample {number}", "type": name}
        print(json.dumps(line | _case(choices, message, arguments.encoding)))
    return status.FINE


def _case(choices: Choices, message: Wire, encoding: str) -> dict[str, Any]:
    cls = type(message)
    frames: list[Any] = (
        message.encode_frames() if encoding == "canonical" else vary(choices, message)
    )
    while encoding == "damaged":
        broken = damage(choices, frames)
        try:
            cls.decode_frames(broken)
        except DecodeError as error:
            return {"frames": [frame.hex() for frame in broken], "error": str(error)}
    decoded = cls.decode_frames(frames)
    case = {"frames": [frame.hex() for frame in frames], "value": to_json(decoded)}
    rewritten = [frame.hex() for frame in decoded.encode_frames()]
    return case if rewritten == case["frames"] else case | {"rewritten": rewritten}

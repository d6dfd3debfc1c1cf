"""Turn JSON lines into wire bytes: the inverse of `inspect --json`.

It prints one line of hex for each message, with tensors inline. A field that is left out takes its
default. Keys that start with `_` are not fields.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from typing import Any

from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.capture.formats import binary
from ts_wire.capture.formats.json_lines import json_values
from ts_wire.capture.formats.json_messages import frames_from_json
from ts_wire.cli import inputs, status
from ts_wire.errors import WireError
from ts_wire.wording import printable

EXAMPLES = """\
examples:
  ts-wire encode '{"_tag": "PauseSchedulerReqInput", "mode": "wait"}'
  ts-wire inspect --json message.bin | jq -c '.world_size = 9' | ts-wire encode
  ts-wire inspect --json stuck.pcap | ts-wire encode --frames > stuck.jsonl
  ts-wire encode request.json | xxd -r -p > request.bin

Exit status: 0 fine, 1 a line is no message, 2 wrong usage or an unreadable file."""

_CONTEXT = ("time", "socket", "sender", "engine", "peer", "address")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", nargs="*", metavar="INPUT", help="a file, or the JSON itself (default: stdin)")
    inputs.add_type_options(parser)
    add(
        "--frames",
        action="store_true",
        help="print JSON lines with every frame, as they are sent, which inspect reads back",
    )


def run(arguments: argparse.Namespace) -> int:
    catalog, result = Catalog(inputs.classes_of(arguments)), status.FINE
    for source in inputs.inputs_of(arguments.input):
        for number, value in _values(source):
            try:
                print(_encoded(value, catalog, arguments))
            except WireError as error:
                sys.stdout.flush()
                print(
                    f"ts-wire: {source.name}, line {number}: {printable(str(error))}",
                    file=sys.stderr,
                )
                result = status.FAULTS
    return result


def _values(source: inputs.Input) -> Iterator[tuple[int, Any]]:
    if source.text is not None and not source.text.lstrip().startswith((b"{", b"[")):
        raise status.UsageError(f"{source.name} is neither a file nor a JSON object")
    with source.open() as stream:
        yield from json_values(binary.text_lines(stream))


def _encoded(value: Any, catalog: Catalog, arguments: argparse.Namespace) -> str:
    if isinstance(value, WireError):
        raise value
    frames = frames_from_json(value, catalog, arguments.type, inline=not arguments.frames)
    if not arguments.frames:
        return frames[0].hex()
    line = {key: value.get(f"_{key}") for key in _CONTEXT}
    line |= {"type": value.get("_tag", arguments.type), "frames": [each.hex() for each in frames]}
    return json.dumps({key: given for key, given in line.items() if given is not None})

"""Send one control operation to the engines that connect, and print each reply.

This command is the frontend: it binds. A value is JSON, unless its field takes text. Each reply is
one line of JSON; the exit status is 1 unless every engine says yes.
"""

import argparse
import json
import warnings
from collections.abc import Iterable
from typing import Any

from ts_wire.cli import link_options, status
from ts_wire.codec import faults, plan
from ts_wire.codec.formats import Format
from ts_wire.codec.json_form import from_json, to_json
from ts_wire.codec.plan import Node
from ts_wire.errors import WireError
from ts_wire.messages.calls import ControlCall
from ts_wire.messages.control_families import ControlRequest
from ts_wire.protocol.errors import CallError
from ts_wire.protocol.methods import METHODS, body_fields, request_named, respelled
from ts_wire.text import quoted
from ts_wire.transport import Client, ExecutionHandle

EXAMPLES = f"""\
examples:
  ts-wire call flush_cache --handshake tcp://127.0.0.1:5557 --engines 2
  ts-wire call pause_generation mode=wait --input tcp://127.0.0.1:5558 --output tcp://127.0.0.1:5559
  ts-wire call release_memory_occupation 'tags=["kv_cache"]' --worker-url ipc:///tmp/engine
  ts-wire call UpdateWeightFromDiskReqInput model_path=/ckpt/400 weight_version=400 --handshake ...

operations (a request's tag works too):
{chr(10).join(f"  {name}" for name in METHODS)}
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("operation", metavar="OPERATION", help="a method name or a request's tag")
    parser.add_argument("fields", nargs="*", metavar="FIELD=VALUE")
    link_options.add_link_arguments(parser, "where to bind")
    parser.add_argument(
        "--engines", type=int, default=1, metavar="N", help="how many must answer (1)"
    )
    parser.add_argument(
        "--timeout",
        type=link_options.seconds,
        metavar="S",
        help="for the engines to connect, and again for their replies "
        "(60; 1800 for the replies to a weight load or to a memory operation)",
    )
    parser.add_argument(
        "--unchecked",
        action="store_true",
        help="gateway link: call any method by name, with any fields",
    )
    parse = parser.parse_known_args

    def parse_with_fields_anywhere(*given: Any) -> tuple[Any, list[str]]:
        # argparse leaves over the positional arguments that follow a flag.
        arguments, rest = parse(*given)
        arguments.fields += [word for word in rest if not word.startswith("-")]
        return arguments, [word for word in rest if word.startswith("-")]

    vars(parser)["parse_known_args"] = parse_with_fields_anywhere


def run(arguments: argparse.Namespace) -> int:
    with link_options.as_a_command(), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: link_options.note(f"warning: {message}")
        handshake = link_options.handshake_of(arguments)
        if arguments.unchecked and handshake is None:
            raise status.UsageError("--unchecked is for the gateway link")
        try:
            request, body = _parse(arguments.operation, arguments.fields, arguments.unchecked)
        except WireError as error:
            raise status.UsageError(str(error)) from None
        with _bind(arguments, handshake) as client:
            link_options.note(f"waiting for engines at {client.addresses}")
            client.wait_ready(60 if arguments.timeout is None else arguments.timeout)
            try:
                result = _send(client, arguments, request, body).wait()
            except CallError as error:
                _print(error.replies)
                raise
    _print(result.replies)
    if not result.success:
        link_options.note(f"{arguments.operation} was refused")
    return status.FINE if result.success else status.FAULTS


def _bind(arguments: argparse.Namespace, handshake: str | None) -> Client:
    link_options.warn_if_exposed(handshake, arguments.input, arguments.output)
    if handshake is not None:
        return Client.gateway(handshake=handshake, engines=arguments.engines)
    return Client.internal(
        input=arguments.input, output=arguments.output, engines=arguments.engines
    )


def _send(
    client: Client,
    arguments: argparse.Namespace,
    request: ControlRequest[Any] | None,
    body: dict[str, Any],
) -> ExecutionHandle[Any]:
    """A method name travels as a call where the link has calls: those say who answered."""
    name, timeout = arguments.operation, arguments.timeout
    if request is None or (name in METHODS and client.addresses.handshake is not None):
        return client.call(name, body, timeout=timeout)
    return client.submit(request, timeout=timeout)


def _print(replies: Iterable[object]) -> None:
    for reply in replies:
        print(json.dumps(to_json(reply)))


def _parse(
    operation: str, pairs: list[str], is_unchecked: bool
) -> tuple[ControlRequest[Any] | None, dict[str, Any]]:
    nodes: dict[str, Node] = {}
    if not is_unchecked:
        nodes = {key: field.node for key, field in body_fields(operation).items()}
    body: dict[str, Any] = {}
    for pair in pairs:
        name, has_value, text = pair.partition("=")
        if not has_value or name in body:
            raise status.UsageError(f"expected FIELD=VALUE, once for each field: {quoted(pair)}")
        if not is_unchecked:
            (name,) = respelled(operation, {name: text})
        node = plan.ANY if is_unchecked else nodes.get(name)
        if node is None:
            nearest = faults.nearest(name, nodes)
            raise status.UsageError(f"{operation} has no field {quoted(name)}{nearest}")
        body[name] = _value(name, node, text)
    if is_unchecked:
        ControlCall(call_id=0, method=operation, args=[body]).encode()
        return None, body
    return request_named(operation, body), body


def _value(name: str, node: Node, text: str) -> Any:
    takes_text = Format.STR in node.by_format or node is plan.ANY
    try:
        data = json.loads({"True": "true", "False": "false"}.get(text, text))
    except (ValueError, RecursionError) as error:
        if takes_text:
            return text
        reason = f"expected {faults.expectation(node)} as JSON, got {quoted(text)}: {error}"
        raise status.UsageError(f"{name}: {reason}") from None
    is_nil = data is None and Format.NIL in node.by_format
    if takes_text and node is not plan.ANY and not is_nil and not isinstance(data, str):
        # `weight_version=400` means the text.
        return text
    return from_json(node, data)

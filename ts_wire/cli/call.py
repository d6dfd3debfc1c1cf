"""Send one control operation to engines, and print each reply.

With --url it calls a fleet that is running. Otherwise this command is the frontend: it binds, and
waits for the engines. A value is JSON, unless its field takes text. Each reply is one line of JSON;
the exit status is 1 unless every engine says yes.
"""

import argparse
import contextlib
import itertools
import json
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from ts_wire.cli import link_options, status
from ts_wire.client.http import ABORT_ROUTE, WORKERS_NAMED
from ts_wire.client.http.secret import VARIABLE
from ts_wire.client.session.results import VERSION_METHOD
from ts_wire.codec import faults, plan
from ts_wire.codec.formats import Format
from ts_wire.codec.json_form import from_json, to_json
from ts_wire.codec.plan import Node
from ts_wire.errors import WireError
from ts_wire.messages.bases import Routed
from ts_wire.messages.calls import ControlCall
from ts_wire.messages.control_families import ControlRequest
from ts_wire.protocol.errors import CallError
from ts_wire.protocol.methods import METHODS, body_fields, request_named, respelled
from ts_wire.text import quoted
from ts_wire.transport import CallResult, Client, ExecutionHandle

_ROUTING = Routed.__dataclass_fields__
_OPERATIONS = "\n".join(
    textwrap.fill(
        " ".join([name, *(f"{key}=" for key in body_fields(name) if key not in _ROUTING)]),
        width=96,
        initial_indent="  ",
        subsequent_indent="      ",
    )
    for name in METHODS
)
EXAMPLES = f"""\
examples:
  ts-wire call pause_generation mode=wait --url http://node1:8001 --url http://node2:8001
  ts-wire call flush_cache --url http://gateway:30000 --selector role=policy
  ts-wire call flush_cache --handshake tcp://127.0.0.1:5557 --engines 2
  ts-wire call is_paused --input tcp://127.0.0.1:5558 --output tcp://127.0.0.1:5559
  ts-wire call release_memory_occupation 'tags=["kv_cache"]' --worker-url ipc:///tmp/engine

operations and their fields (a request's tag works too):
{_OPERATIONS}
  {VERSION_METHOD}

with --url only:
  {ABORT_ROUTE} rid= abort_all=
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("operation", metavar="OPERATION", help="a method name or a request's tag")
    parser.add_argument("fields", nargs="*", metavar="FIELD=VALUE")
    running = parser.add_argument_group("a fleet that is running, over HTTP")
    running.add_argument(
        "--url", action="append", help="an engine's control port, or a gateway; repeat for more"
    )
    running.add_argument(
        "--selector", help="only a gateway's workers that match, as in role=policy"
    )
    running.add_argument(
        "--token", help=f"the bearer token; {VARIABLE} keeps it out of the process list"
    )
    link_options.add_link_arguments(parser, "or be the frontend: where to bind")
    parser.add_argument(
        "--engines", type=int, metavar="N", help="how many must connect and answer (1)"
    )
    parser.add_argument(
        "--timeout",
        type=link_options.seconds,
        metavar="S",
        help="for the engines to connect, and again for their replies "
        "(60; 1800 for the replies to what may take minutes, such as a weight load)",
    )
    parser.add_argument(
        "--unchecked",
        action="store_true",
        help="with --url or on the gateway link: call any method by name, with any fields",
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
        handshake = _checked_link(arguments)
        name = arguments.operation
        is_route = name == VERSION_METHOD or (arguments.url and name == ABORT_ROUTE)
        with _as_wrong_usage():
            request, body = _parse(name, arguments.fields, arguments.unchecked or is_route)
        with _connect(arguments, handshake) as client:
            if arguments.url:
                with _as_wrong_usage():
                    handle = client.call(name, body, timeout=arguments.timeout)
            else:
                link_options.note(f"waiting for engines at {client.addresses}")
                client.wait_ready(60 if arguments.timeout is None else arguments.timeout)
                handle = _send(client, arguments, request, body)
            try:
                result = handle.wait()
            except CallError as error:
                _print(error)
                for worker, failure in list(error.failures.items())[WORKERS_NAMED:]:
                    link_options.note(f"{worker}: {failure}")
                raise
    _print(result)
    if result.disagreement:
        link_options.note(result.disagreement)
    if not result.success:
        link_options.note(f"{name} was refused")
    return status.FINE if result.success else status.FAULTS


@contextlib.contextmanager
def _as_wrong_usage() -> Iterator[None]:
    try:
        yield
    except WireError as error:
        raise status.UsageError(str(error)) from None


def _checked_link(arguments: argparse.Namespace) -> str | None:
    """Return the gateway link's handshake address, or None if the flags name another link."""
    binding = (arguments.handshake, arguments.worker_url, arguments.input, arguments.output)
    if arguments.url:
        if any(binding) or arguments.engines is not None:
            raise status.UsageError("--url binds nothing: leave out --engines and the addresses")
        return None
    if not any(binding):
        raise status.UsageError(
            "give --url for a running fleet; to be the frontend, give --handshake, "
            "or --worker-url, or both --input and --output"
        )
    if arguments.selector is not None or arguments.token is not None:
        raise status.UsageError("--selector and --token go with --url")
    handshake = link_options.handshake_of(arguments)
    if arguments.unchecked and handshake is None:
        raise status.UsageError("--unchecked is for the gateway link, or --url")
    return handshake


def _connect(arguments: argparse.Namespace, handshake: str | None) -> Client:
    if arguments.url:
        return Client.http(*arguments.url, token=arguments.token, selector=arguments.selector)
    link_options.warn_if_exposed(handshake, arguments.input, arguments.output)
    engines = 1 if arguments.engines is None else arguments.engines
    if handshake is not None:
        return Client.gateway(handshake=handshake, engines=engines)
    return Client.internal(input=arguments.input, output=arguments.output, engines=engines)


def _send(
    client: Client,
    arguments: argparse.Namespace,
    request: ControlRequest[Any] | None,
    body: dict[str, Any],
) -> ExecutionHandle[Any]:
    """A method name travels as a call where the link has calls: those say who answered."""
    name, timeout = arguments.operation, arguments.timeout
    if name == VERSION_METHOD and not arguments.unchecked:
        return client.call(name, timeout=timeout)
    if request is None:
        call = ControlCall(call_id=0, method=name, args=[body] if body else [])
        return client.submit(call, timeout=timeout)
    if name in METHODS and client.addresses.handshake is not None:
        return client.call(name, body, timeout=timeout)
    return client.submit(request, timeout=timeout)


def _print(ending: CallResult[Any] | CallError) -> None:
    replies: Sequence[Any] = ending.replies
    for engine, reply in itertools.zip_longest(ending.engines, replies):
        if isinstance(engine, str):
            print(json.dumps({"worker": engine, **reply.outcome()._asdict()}))
        else:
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
        if not is_unchecked:
            (name,) = respelled(operation, {name: text})
        if not has_value or name in body:
            raise status.UsageError(f"expected FIELD=VALUE, once for each field: {quoted(pair)}")
        node = plan.ANY if is_unchecked else nodes.get(name)
        if node is None:
            nearest = faults.nearest(name, nodes)
            raise status.UsageError(f"{operation} has no field {quoted(name)}{nearest}")
        # An id is text, even if it looks like a number.
        body[name] = text if is_unchecked and name == "rid" else _value(name, node, text)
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

"""Run simulated engines, to test a frontend without a GPU.

They stream deterministic tokens and follow the rules for pausing, memory and weights. They run
until Ctrl-C, and connect again whenever a new frontend comes.
"""

import argparse
from typing import Any

from ts_wire.cli import link_options, status
from ts_wire.protocol.errors import UnsupportedError
from ts_wire.protocol.methods import operation_named
from ts_wire.rules.states import REVISION_1, REVISIONS
from ts_wire.testing.simulator.engine import SimulatedEngine
from ts_wire.text import counted

EXAMPLES = """\
examples:
  ts-wire engine --handshake tcp://127.0.0.1:5557 --ranks 2
  ts-wire engine --worker-url ipc:///tmp/engine --delay pause_generation=2.5
  ts-wire engine --input tcp://127.0.0.1:5558 --output tcp://127.0.0.1:5559 \\
      --ranks 2 --refuse flush_cache@1='busy' --drop update_weights_from_disk@0
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    link_options.add_link_arguments(parser, "the frontend to connect to")
    for flag, default, text in (
        ("--ranks", 1, "how many engines to simulate"),
        ("--first-index", 0, "the first engine's index on the gateway link"),
        ("--vocab-size", 16, "token ids stay below this"),
        ("--max-model-len", 4096, "the most tokens in a prompt and its completion"),
    ):
        parser.add_argument(
            flag, type=int, default=default, metavar="N", help=f"{text} ({default})"
        )
    parser.add_argument(
        "--step-seconds",
        type=link_options.seconds,
        default=0.001,
        metavar="S",
        help="the time between two tokens (0.001)",
    )
    parser.add_argument(
        "--revision",
        choices=list(REVISIONS),
        default=REVISION_1.name,
        help=f"whose rules to keep ({REVISION_1.name})",
    )
    faults = parser.add_argument_group(
        "faults", "OP is a method name or a tag. OP@RANK strikes one rank. Each flag may repeat."
    )
    for flag, metavar, text in (
        ("--delay", "OP=SECONDS", "answer late"),
        ("--refuse", "OP[=MESSAGE]", "answer with a failure"),
        ("--drop", "OP", "never answer"),
        ("--die", "OP", "vanish without a word when it arrives"),
    ):
        faults.add_argument(flag, action="append", default=[], metavar=metavar, help=text)


def run(arguments: argparse.Namespace) -> int:
    with link_options.as_a_command(), link_options.stop_signal() as stop:
        faults = [
            _parse_fault(kind, text)
            for kind in ("die", "drop", "refuse", "delay")
            for text in getattr(arguments, kind)
        ]
        engine, where = _engine(arguments)
        with engine:
            for kind, values, options in faults:
                getattr(engine, kind)(*values, **options)
            engine.start()
            link_options.note(f"simulating {counted(arguments.ranks, 'engine')} for {where}")
            while not stop.is_set():
                if engine.wait_until(lambda: not engine.is_alive, 0.1):
                    link_options.note("every engine has died")
                    return status.FAULTS
    return status.FINE


def _engine(arguments: argparse.Namespace) -> tuple[SimulatedEngine, str]:
    names = ("ranks", "vocab_size", "max_model_len", "step_seconds", "revision")
    options: dict[str, Any] = {name: getattr(arguments, name) for name in names} | {"start": False}
    handshake = link_options.handshake_of(arguments)
    if handshake is not None:
        first = arguments.first_index
        return SimulatedEngine.gateway(handshake, first_index=first, **options), handshake
    if arguments.first_index:
        raise status.UsageError("--first-index is for the gateway link")
    engine = SimulatedEngine.internal(input=arguments.input, output=arguments.output, **options)
    return engine, f"input {arguments.input}, output {arguments.output}"


def _parse_fault(kind: str, text: str) -> tuple[str, list[Any], dict[str, Any]]:
    target, has_value, value = text.partition("=")
    operation, has_rank, rank = target.partition("@")
    values: list[Any] = [operation]
    options: dict[str, Any] = {} if kind == "die" else {"times": None}
    try:
        operation_named(operation)
        options["rank"] = int(rank) if has_rank else None
        if kind == "delay":
            values.append(link_options.seconds(value))
        elif has_value and kind == "refuse":
            values.append(value)
        elif has_value:
            raise ValueError(value)
    except UnsupportedError as error:
        raise status.UsageError(f"--{kind}: {error}") from None
    except ValueError:
        form = {"delay": "=SECONDS", "refuse": "[=MESSAGE]"}.get(kind, "")
        raise status.UsageError(f"--{kind} takes OP[@RANK]{form}, not {text!r}") from None
    return kind, values, options

"""Take the place of a frontend, and find out whether an engine keeps the protocol's rules.

It binds the addresses and waits for the engine, which may be in any language and have any model.
The scenarios leave it awake, unpaused and with the weights that it had.
Fuzzing may kill the engine. The exit status is 0 if no rule was broken, and 1 otherwise.
"""

import argparse
import dataclasses
import json
import signal
import sys
from typing import Any

from ts_wire.cli import link_options, status
from ts_wire.cli.terminal import FAULT, REMARK, Terminal
from ts_wire.rules.states import REVISIONS
from ts_wire.testing.check import checker
from ts_wire.testing.check.checker import EngineCheck
from ts_wire.testing.check.report import CheckReport, Verdict, summary_of
from ts_wire.testing.check.rig import Settings
from ts_wire.testing.check.scenarios import SCENARIOS
from ts_wire.testing.check.sequences import KINDS

EXAMPLES = f"""\
examples:
  ts-wire check --handshake tcp://127.0.0.1:5557
  ts-wire check --input tcp://127.0.0.1:5558 --output tcp://127.0.0.1:5559 --skip logprobs
  ts-wire check --handshake tcp://127.0.0.1:5557 --fuzz 500 --seed 7 --start './my-engine 5557'
  ts-wire check --handshake tcp://127.0.0.1:5557 --replay fuzz-7.tswire

scenarios:
{chr(10).join(f"  {name:<20} {each.summary}" for name, each in SCENARIOS.items())}
"""
_STYLES = {"kept": "green", "broken": FAULT, "skipped": REMARK}
_FUZZ_FLAGS = ("seed", "kinds", "keep_going", "shrink_seconds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    link_options.add_link_arguments(parser, "where to bind")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    parser.add_argument(
        "--save",
        metavar="FILE",
        help="record the scenarios' messages; with --fuzz, a failure's (fuzz-SEED.tswire)",
    )
    engine = parser.add_argument_group("the engine")
    engine.add_argument(
        "--start",
        metavar="COMMAND",
        help="a shell command that runs it, with the addresses in $TS_WIRE_HANDSHAKE, or in "
        "$TS_WIRE_INPUT and $TS_WIRE_OUTPUT. The fuzzer restarts it to shrink a failure",
    )
    engine.add_argument(
        "--bind-after",
        metavar="TEXT",
        help="leave the addresses free until the command has printed this, for an engine that "
        "avoids ports in use",
    )
    engine.add_argument("--engines", type=int, metavar="N", help="how many ranks (worked out)")
    engine.add_argument("--revision", choices=REVISIONS, help="its rules (worked out)")
    engine.add_argument(
        "--max-model-len", type=int, metavar="N", help="its limit, which only a gateway is told"
    )
    for flag, default, text in (
        ("--timeout", checker.TIMEOUT, "the silence after which an answer is missing"),
        ("--connect-timeout", checker.CONNECT_TIMEOUT, "how long it may take to connect"),
    ):
        engine.add_argument(
            flag,
            type=link_options.seconds,
            default=default,
            metavar="S",
            help=f"{text} ({default:g})",
        )
    scenarios = parser.add_argument_group(
        "scenarios", "Each flag may repeat, or list several: A,B."
    )
    for flag, text in ("--only", "play just this one"), ("--skip", "leave this one out"):
        scenarios.add_argument(
            flag, action="extend", type=_names, default=[], metavar="NAME", help=text
        )
    others = parser.add_argument_group("instead of the scenarios")
    instead = others.add_mutually_exclusive_group()
    instead.add_argument(
        "--replay",
        metavar="FILE",
        help="send a recording's requests again, weight loads too, and judge the answers",
    )
    instead.add_argument(
        "--fuzz", type=int, metavar="N", help="send N generated sequences. This may kill the engine"
    )
    others.add_argument("--seed", type=int, metavar="S", help="which sequences (0)")
    others.add_argument("--kinds", type=_names, metavar="A,B", help=f"some of {','.join(KINDS)}")
    others.add_argument(
        "--keep-going", action="store_const", const=True, help="look for more than one failure"
    )
    others.add_argument(
        "--shrink-seconds",
        type=link_options.seconds,
        metavar="S",
        help=f"the most time for making a failure shorter ({checker.SHRINK_SECONDS:g})",
    )


def run(arguments: argparse.Namespace) -> int:
    _refuse_idle_flags(arguments)
    terminal = Terminal(sys.stdout)
    # Like Ctrl-C, this must resume the engine, and end one that we started.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with link_options.as_a_command(), _bound(arguments) as check:
            addresses = check.addresses
            link_options.warn_if_exposed(addresses.handshake or addresses.input)
            link_options.note(f"waiting for an engine: {addresses}")
            if not arguments.json:
                check.on_verdict = lambda verdict: _show(terminal, verdict)
            report = _report(check, arguments)
    finally:
        signal.signal(signal.SIGTERM, before)
    if arguments.json:
        print(json.dumps(report.as_json()))
    else:
        terminal.lines([[], [(summary_of(report), "")]])
    return status.FINE if report else status.FAULTS


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _refuse_idle_flags(arguments: argparse.Namespace) -> None:
    for name in _FUZZ_FLAGS:
        if arguments.fuzz is None and getattr(arguments, name) is not None:
            raise status.UsageError(f"--{name.replace('_', '-')} needs --fuzz")
    is_instead = arguments.fuzz is not None or arguments.replay is not None
    if is_instead and (arguments.only or arguments.skip):
        raise status.UsageError("--only and --skip are for the scenarios, not --fuzz or --replay")
    if arguments.replay is not None and arguments.save is not None:
        raise status.UsageError("--save is for the scenarios or --fuzz, not --replay")


def _bound(arguments: argparse.Namespace) -> EngineCheck:
    options = {each.name: getattr(arguments, each.name) for each in dataclasses.fields(Settings)}
    handshake = link_options.handshake_of(arguments)
    if handshake is not None:
        return EngineCheck.gateway(handshake=handshake, **options)
    return EngineCheck.internal(input=arguments.input, output=arguments.output, **options)


def _report(check: EngineCheck, arguments: argparse.Namespace) -> CheckReport:
    if arguments.replay is not None:
        return check.replay(arguments.replay)
    if arguments.fuzz is None:
        return check.run(*arguments.only, skip=arguments.skip, save=arguments.save)
    given: dict[str, Any] = {name: getattr(arguments, name) for name in _FUZZ_FLAGS}
    options = {name: value for name, value in given.items() if value is not None}
    return check.fuzz(arguments.fuzz, save=arguments.save, **options)


def _show(terminal: Terminal, verdict: Verdict) -> None:
    first, *details = str(verdict).split("\n")
    terminal.line([(verdict.status, _STYLES[verdict.status]), (first[len(verdict.status) :], "")])
    terminal.lines([(line, "")] for line in details)
    sys.stdout.flush()

"""Parses the command line, runs one command, and turns what it raises into an exit status."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import ts_wire
from ts_wire.cli import status

# Each is a module of this package with EXAMPLES, add_arguments(parser) and run(arguments).
# Only the one that is asked for is imported.
COMMANDS = {
    "inspect": "show messages or a capture, and find its faults",
    "encode": "turn JSON lines into wire bytes",
    "diff": "compare two messages field by field",
    "redact": "write a recording with nothing private in it, for a bug report",
    "call": "send one control operation to engines",
    "record": "attach to a running frontend or gateway, and show and record its traffic",
    "tap": "watch and record the traffic between a frontend and its engines",
    "engine": "run simulated engines",
    "check": "find out whether an engine keeps the rules",
    "schema": "show, export and check descriptions of the protocol",
    "sample": "print a seeded corpus of messages",
}
_OUT_OF_MEMORY = -1


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        arguments = parser_for(words[0] if words else "").parse_args(words)
        result: int = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes again on exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return status.FINE
    except KeyboardInterrupt:
        return status.INTERRUPTED
    except MemoryError:
        # Say so only after leaving this block, which lets go of the frames and all that they hold.
        result = _OUT_OF_MEMORY
    except (status.UsageError, OSError, ts_wire.WireError) as error:
        print(f"ts-wire: {error}", file=sys.stderr)
        return status.FAULTS if isinstance(error, ts_wire.WireError) else status.WRONG_USAGE
    if result == _OUT_OF_MEMORY:
        print("ts-wire: out of memory: this input needs more than is allowed here", file=sys.stderr)
        return status.WRONG_USAGE
    return result


def parser_for(chosen: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ts-wire",
        description="Read, write and drive the TokenSpeed wire protocol.",
        epilog="Exit status: 0 fine, 1 the input has faults, 2 wrong usage or an unreadable file. "
        "'ts-wire COMMAND --help' shows examples.",
    )
    version = f"ts-wire {ts_wire.__version__} ({ts_wire.BACKEND} back end)"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if name == chosen:
            module = importlib.import_module(f"ts_wire.cli.{name}")
            command.description, command.epilog = module.__doc__, module.EXAMPLES
            command.set_defaults(run=module.run)
            module.add_arguments(command)
    return parser

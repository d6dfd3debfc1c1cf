"""Show, export and check descriptions of the protocol.

A source is a schema file, a shipped one (release-0.1.1, revision-1, vllm-0.35.0), or an engine's
folder, Python file, wheel, sdist or installed package. These are parsed, never imported or run.
module:Name imports a Struct, dataclass, Wire class, family or union, from the current folder too.
"""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable, Iterable

from ts_wire import schema
from ts_wire.cli import status
from ts_wire.cli.sources import schema_of
from ts_wire.codec.faults import nearest
from ts_wire.schema.render import json_schema, listing
from ts_wire.text import counted, quoted

EXAMPLES = """examples:
  ts-wire schema show InitWeightsUpdateGroupReqInput
  ts-wire schema export sglang-1.0.1-*.whl > sglang.json
  ts-wire schema show FlushCacheReqInput --schema sglang.json
  ts-wire schema check tokenspeed
  ts-wire schema check ./engine --against deployed.json --json
  ts-wire schema check new_messages:Request --against old_messages:Request

exit status: 0 fine, 1 check has breaking findings, 2 wrong usage or an unreadable source"""

_SUMMARIES = {
    "show": "list the messages, or show one with its positions, direction and reply",
    "export": "print our description, or that of an engine",
    "check": "compare a source with ours, or with another, in each direction",
}
_FORMATS: dict[str, Callable[[schema.Schema], str]] = {
    "schema": schema.Schema.dumps,
    "json-schema": json_schema.json_schema,
    "markdown": listing.markdown,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    about_sources = (__doc__ or "").partition("\n")[2]

    def add(name: str, act: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        action = actions.add_parser(
            name,
            help=_SUMMARIES[name],
            description=f"{_SUMMARIES[name].capitalize()}.\n{about_sources}",
            epilog=EXAMPLES,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        action.set_defaults(act=act, all=False)
        return action

    show, export, check = add("show", _show), add("export", _export), add("check", _check)
    show.add_argument("tag", metavar="TAG", nargs="?", help="a message's tag or name")
    show.add_argument("--schema", metavar="SOURCE", help="whose messages (default: ours)")
    export.add_argument("source", metavar="SOURCE", nargs="?", help="default: ours")
    export.add_argument(
        "--format",
        choices=_FORMATS,
        default="schema",
        help="a schema file (the default), a JSON Schema for 'inspect --json', or a reference page",
    )
    check.add_argument("other", metavar="OTHER", help="the source to check")
    check.add_argument(
        "--against", metavar="BASE", help="the source to check it against (default: ours)"
    )
    check.add_argument("--json", action="store_true", help="print one JSON object")
    for action in export, check:
        action.add_argument(
            "--all",
            action="store_true",
            help="in a large source, take the structs that look like no messages too",
        )


def run(arguments: argparse.Namespace) -> int:
    try:
        result: int = arguments.act(arguments)
    except schema.SchemaError as error:
        # Status 1 is kept for breaking findings, so that CI can tell them from a wrong path.
        raise status.UsageError(str(error)) from error
    return result


def _print(text: str) -> None:
    """Write text that a narrow encoding, such as a Windows pipe's, may have no letters for."""
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))


def _show(arguments: argparse.Namespace) -> int:
    described = schema_of(arguments.schema)
    if arguments.tag is None:
        _print(listing.overview(described))
    elif struct := described.find(arguments.tag):
        _print(listing.details(described, struct))
    elif arguments.tag in described.unions:
        members = {name: described.messages[name] for name in described.unions[arguments.tag]}
        _print(listing.overview(dataclasses.replace(described, messages=members)))
    else:
        hint = nearest(arguments.tag, described.messages)
        raise status.UsageError(f"{described.name} has no message {quoted(arguments.tag)}{hint}")
    return status.FINE


def _export(arguments: argparse.Namespace) -> int:
    described = schema_of(arguments.source, arguments.all)
    _print(_FORMATS[arguments.format](described))
    _tell(described.remarks)
    return status.FINE


def _tell(remarks: Iterable[str]) -> None:
    for remark in remarks:
        print(f"remark: {remark}", file=sys.stderr)


def _check(arguments: argparse.Namespace) -> int:
    other, base = (schema_of(each, arguments.all) for each in (arguments.other, arguments.against))
    if other.name == base.name and arguments.other != arguments.against:
        other = dataclasses.replace(other, name=arguments.other)
        base = dataclasses.replace(base, name=arguments.against or "ts_wire")
    findings = schema.compare(base, other)
    breaking = sum(finding.breaking for finding in findings)
    unread = list(dict.fromkeys(base.remarks + other.remarks))
    if arguments.json:
        report = {
            "base": base.name,
            "other": other.name,
            "breaking": breaking > 0,
            "findings": [
                dataclasses.asdict(each) | {"breaking": each.breaking} for each in findings
            ],
            "unread": unread,
        }
        print(json.dumps(report, indent=2))
    else:
        totals = f"{breaking:,} breaking, {counted(len(findings) - breaking, 'remark')}"
        if unread:
            was = "was" if len(unread) == 1 else "were"
            totals += f"; {counted(len(unread), 'part')} of the sources {was} not read for certain"
        _print("".join(f"{each}\n" for each in findings))
        _print(f"{other.name} against {base.name}: {totals}\n")
    _tell(unread)
    return status.FAULTS if breaking else status.FINE

"""What `inspect`, `encode` and `diff` share: their inputs, and the options for reading them."""

import argparse
import contextlib
import io
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import BinaryIO, NamedTuple, cast

from ts_wire.capture import Capture, CaptureError
from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.cli.status import UsageError
from ts_wire.cli.terminal import is_fancy
from ts_wire.errors import WireError
from ts_wire.wire import Wire
from ts_wire.wording import clipped, printable

_LARGE_FILE = 8 << 20
_FILE_NAME = re.compile(r"[^\s'\"\[{]*\.[A-Za-z]\w{0,8}|[./~][^\s'\"\[{]*")


class Input(NamedTuple):
    """A file, text from the command line, or standard input if it has neither.

    Attributes:
        sequels: The files that continue the one at `path`, if a capture was rotated.
    """

    name: str
    path: str | None = None
    text: bytes | None = None
    sequels: tuple[str, ...] = ()

    @contextlib.contextmanager
    def open(self, with_progress: bool = False) -> Iterator[BinaryIO]:
        if self.path is None:
            yield sys.stdin.buffer if self.text is None else io.BytesIO(self.text)
            return
        if self.sequels:
            from ts_wire.capture.formats.pcap.rotation import JoinedFiles

            with JoinedFiles([self.path, *self.sequels]) as joined:
                yield cast(BinaryIO, joined)
            return
        with open(self.path, "rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            if not (with_progress and size >= _LARGE_FILE and sys.stderr.isatty()):
                yield stream
                return
            from rich.console import Console
            from rich.progress import Progress

            console = Console(stderr=True, color_system="auto" if is_fancy(sys.stderr) else None)
            bar = Progress(console=console, transient=True, redirect_stdout=False)
            with bar:
                yield bar.wrap_file(stream, size, description="Reading")


def inputs_of(words: Sequence[str]) -> list[Input]:
    """Neighbouring words that name no file are one text, so that hex needs no quotes."""
    inputs: list[Input] = []
    for word in words or ["-"]:
        if word == "-":
            if sys.stdin is None or (not words and sys.stdin.isatty()):
                raise UsageError("give a file or text, or pipe it in; --help shows examples")
            inputs.append(Input("standard input"))
        elif os.path.exists(word):
            inputs.append(Input(printable(word), path=word))
        elif _FILE_NAME.fullmatch(word):
            raise UsageError(f"{printable(word)}: no such file")
        elif inputs and inputs[-1].text is not None:
            text = inputs[-1].text + b"\n" + os.fsencode(word)
            inputs[-1] = inputs[-1]._replace(text=text)
        else:
            inputs.append(Input(repr(clipped(word, 40)), text=os.fsencode(word)))
    return _with_rotations_joined(inputs)


def _with_rotations_joined(inputs: list[Input]) -> list[Input]:
    paths = [each.path for each in inputs if each.path is not None]
    if len(paths) < 2:
        return inputs
    from ts_wire.capture.formats.pcap.rotation import rotations

    for first, *sequels in rotations(paths):
        name = f"{printable(first)} to {printable(sequels[-1])}"
        joined = Input(name, first, sequels=tuple(sequels))
        kept = (each for each in inputs if each.path not in joined.sequels)
        inputs = [joined if each.path == first else each for each in kept]
    return inputs


def add_format_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=Capture.FORMATS,
        metavar="FORM",
        help=f"the input's form, where its content does not tell: {', '.join(Capture.FORMATS)}",
    )


def add_type_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--type", metavar="NAME", help="the struct, for one that has no tag")
    add_schema_option(parser)


def add_schema_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--schema",
        metavar="SOURCE",
        help="the messages to use instead of ts_wire's: a schema file, a known revision, an "
        "engine's source, or module:Name to import a class, family or union",
    )


def classes_of(arguments: argparse.Namespace) -> Mapping[str, type[Wire]] | None:
    """Return the classes of `--schema`, and check `--type` against them."""
    classes = None
    try:
        if arguments.schema is not None:
            from ts_wire.cli.sources import classes_to_read_with

            classes = classes_to_read_with(arguments.schema)
        if getattr(arguments, "type", None) is not None:
            Catalog(classes).node_named(arguments.type)
    except WireError as error:
        raise UsageError(printable(str(error))) from None
    return classes


@contextlib.contextmanager
def naming(source: Input) -> Iterator[None]:
    """Turn an input that cannot be read at all into wrong usage."""
    try:
        yield
    except CaptureError as error:
        raise UsageError(f"{source.name}: {printable(str(error))}") from None


def nothing_found(source: Input) -> str:
    if source.text is not None:
        return f"{source.name} is neither a file nor a message in a form that ts-wire reads"
    return f"no TokenSpeed or vLLM message found in {source.name}"

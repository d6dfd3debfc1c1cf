"""The output of xxd, hexdump and od, and the like from tcpdump and Wireshark."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

from ts_wire.capture.dialects import recognition, shapes
from ts_wire.capture.formats import limits
from ts_wire.capture.formats.format import Fit, InputFormat, Sample, Source, plain
from ts_wire.capture.formats.text.literals import unsigned
from ts_wire.capture.formats.text.prefixes import without_prefix
from ts_wire.capture.message import CapturedMessage, CaptureError

_ROW = re.compile(r"\s*(?:0x)?([0-9a-fA-F]{4,16})(:?)(\s.*)?")
_FIRST_ROW = re.compile(
    r"^[ \t]*(?:(?:0x)?0{4,16}:?|(?:0x)?[0-9a-f]{4,16}:|[0-9a-f]{7}0(?= .*\|$)) +[0-9a-f\\-]",
    re.M | re.I,
)
# A first row behind what a logger puts before each line.
_LOGGED_FIRST_ROW = re.compile(r"(?<=[^\s] )0{8}(?:: | {2})[0-9a-f]{2} ?[0-9a-f]{2} ", re.I)
_CHARACTER_COLUMN = re.compile(r"  +[|>].*[|<]\s*$")
_ESCAPES = {"\\" + name: code for name, code in zip("0abtnvfr", (0, *range(7, 14)), strict=True)}
_MOST_BARE_ROWS = 1 << 13
# Repeated rows are paid for in blocks, before their memory is taken.
_BLOCK = 1 << 14


@dataclass(slots=True)
class _Row:
    offset: str
    has_colon: bool
    text: str
    repeats: bool = False


@dataclass(slots=True)
class _Dump:
    extent: limits.Extent
    rows: list[_Row] = field(default_factory=list)


def _fit(sample: Sample) -> Fit:
    text = sample.text
    if _FIRST_ROW.search(text) or _LOGGED_FIRST_ROW.search(text):
        return Fit.LIKELY
    is_indented = sample.is_whole and text.lstrip("\n").startswith(" ")
    return Fit.LIKELY if is_indented and _read_bare_dump(text.splitlines()) else Fit.NONE


def _read(source: Source) -> Iterator[CapturedMessage]:
    lines = map(plain, source.lines())
    head = list(islice(lines, _MOST_BARE_ROWS))
    is_indented = next(filter(None, head), "").startswith(" ")
    bare = _read_bare_dump(head) if is_indented and len(head) < _MOST_BARE_ROWS else None
    for data in [bare] if bare else _read_dumps(chain(head, lines), source.budget):
        yield from source.read_bytes(data)


DUMP = InputFormat("dump", _fit, _read)


def _read_dumps(lines: Iterable[str], budget: limits.Budget) -> Iterator[bytes]:
    """Yield the bytes of each dump. A new one starts where the offset is 0 again.

    A `*` stands for any number of repeated rows, so it spends the budget as compression does.
    Likewise, dumps are held back while the budget is in debt, so that a refusal comes quickly.

    Raises:
        CaptureError: The rows of a dump do not add up to its offsets, or are past a limit.
    """
    dump, first, held = None, "", []
    for number, whole_line in enumerate(lines, 1):
        if logged := _LOGGED_FIRST_ROW.search(whole_line):
            first = whole_line[: logged.start()]
        line = without_prefix(whole_line, first) if first else whole_line
        match = _ROW.fullmatch(line)
        if match:
            if dump is not None and not match[1].strip("0"):
                held.append(_bytes_of(dump, budget))
                dump = None
                if not budget.is_in_debt:
                    yield from held
                    held.clear()
            dump = dump or _Dump(limits.Extent(number))
            dump.extent.add(line)
            dump.rows.append(_Row(match[1], bool(match[2]), match[3] or ""))
        elif line.strip() == "*" and dump is not None:
            dump.rows[-1].repeats = True
    yield from held if dump is None else [*held, _bytes_of(dump, budget)]


def _read_bare_dump(lines: list[str]) -> bytes | None:
    """Read what `od -An` prints in a notation other than hex bytes, if that gives a message."""
    for notation in _NOTATIONS:
        try:
            data = b"".join(notation(_Row("", False, line)) for line in lines)
        except (ValueError, OverflowError):
            continue
        # Words are padded with zeros, and no offset says where the bytes end.
        trimmed = (data[: len(data) - n] for n in range(4) if not any(data[len(data) - n :]))
        data = next(filter(shapes.is_one_value, trimmed), data)
        if recognition.may_be_message(data):
            return data
    return None


def _cells(row: _Row) -> list[str]:
    if row.has_colon:
        return row.text.lstrip().partition("  ")[0].split()
    return _CHARACTER_COLUMN.sub("", row.text[:4096]).split()


def _hex_groups(row: _Row) -> bytes:
    """Bytes in order: xxd in any grouping, and single bytes from the other tools."""
    if row.has_colon:
        return bytes.fromhex("".join(_cells(row)))
    cells = _CHARACTER_COLUMN.sub("", row.text[:4096]).strip().partition("   ")[0].split()
    if any(len(cell) != 2 for cell in cells):
        raise ValueError
    return bytes.fromhex("".join(cells))


def _words(radix: int, sizes: dict[int, int]) -> Callable[[_Row], bytes]:
    """Little-endian words, whose size in bytes goes by their number of digits."""

    def read(row: _Row) -> bytes:
        cells = _cells(row)
        if row.has_colon and radix == 16:
            # xxd -e aligns a short last word to the right of its column.
            return b"".join(bytes.fromhex(cell)[::-1] for cell in row.text[:36].split())
        if any(len(cell) not in sizes for cell in cells):
            raise ValueError
        return b"".join(int(cell, radix).to_bytes(sizes[len(cell)], "little") for cell in cells)

    return read


def _decimal(row: _Row) -> bytes:
    return bytes(map(unsigned, map(int, _cells(row))))


def _characters(row: _Row) -> bytes:
    cells = (row.text[at : at + 4].strip() for at in range(0, len(row.text), 4))
    return bytes(
        ord(cell or " ") if len(cell) < 2 else _ESCAPES[cell] if cell in _ESCAPES else int(cell, 8)
        for cell in cells
    )


_NOTATIONS = (
    _hex_groups,
    _words(8, {3: 1, 6: 2, 11: 4}),
    _words(16, {4: 2, 8: 4, 16: 8}),
    _words(2, {8: 1}),
    _words(10, dict.fromkeys(range(1, 6), 2)),
    _decimal,
    _characters,
)


def _bytes_of(dump: _Dump, budget: limits.Budget) -> bytes:
    """A dump does not name its notation, so try each.

    The rows have to add up to the offsets. If they do in several notations, the first that gives a
    message is taken.
    """
    fitting = b""
    for notation in _NOTATIONS:
        try:
            rows = [notation(row) for row in dump.rows]
        except (ValueError, OverflowError):
            continue
        for radix in (8, 16, 10) if len(dump.rows[0].offset) == 7 else (16, 8, 10):
            runs = _runs(dump.rows, rows, radix)
            what = f"the `*` rows of the dump in line {dump.extent.first_line:,} repeat"
            if sum(size for _, size in runs) > limits.UNFRAMED_BYTES:
                limit = limits.in_mebibytes(limits.UNFRAMED_BYTES)
                raise limits.PastLimitError(f"{what} past the limit of {limit} for one dump")
            for row, size in runs:
                if size > len(row):
                    block = row * (min(size, _BLOCK) // len(row) or 1)
                    for _ in range(0, size, len(block)):
                        budget.spend(what, block)
            data = b"".join((row * -(-size // len(row)))[:size] for row, size in runs if size)
            if data and recognition.may_be_message(data):
                return data
            fitting = fitting or data
    if not fitting:
        raise CaptureError(
            f"line {dump.extent.first_line}: the rows of this dump do not add up to its offsets; "
            "a line may be missing or wrapped"
        )
    return fitting


def _runs(rows: list[_Row], contents: list[bytes], radix: int) -> list[tuple[bytes, int]]:
    """Return each row's bytes and how many it stands for, or nothing if the rows do not add up."""
    try:
        offsets = [int(row.offset, radix) for row in rows]
    except ValueError:
        return []
    runs = []
    for index, content in enumerate(contents[:-1]):
        size = offsets[index + 1] - offsets[index]
        runs.append((content, size))
        if rows[index].repeats and content and size > 0:
            continue
        # The last row of a dump is padded, and the final offset says by how much.
        padding = len(content) - size
        is_last = index == len(rows) - 2 and not contents[-1]
        if padding and not (is_last and 0 < padding < len(content)):
            return []
        if content[size:].strip(b"\0 "):
            return []
    return [*runs, (contents[-1], len(contents[-1]))]

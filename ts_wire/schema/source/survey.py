"""Picks the files worth parsing, by searching their text. It may pick too many, never too few."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from typing import NamedTuple

from ts_wire.schema import limits
from ts_wire.schema.errors import SourceError
from ts_wire.schema.source.files import Files

# With more files of structs than this, a source uses them for its settings too.
MANY_FILES = 50
_HEADER_BYTES = 2_000
# Each pattern starts with literal text, which is what makes searching 100 MB quick.
_CLASS = re.compile(rb"class[ \t]+([\w\x80-\xff]+)[ \t]*[\[(]")
_IMPORT_ALIAS = re.compile(rb" as ([A-Za-z_]\w*)[ \t]*[,)#\r\n]")
_ASSIGNED_ALIAS = re.compile(rb"\n(_*[A-Z]\w*)(?:: [\w.]+)? ?= ?([\w.]+)[ \t]*[\[#\r\n]")
_COMMENT = re.compile(rb"#.*")
_HEADER_END = re.compile(rb"[)\]]\s*:")
_WORD = re.compile(rb"[\w\x80-\xff]+")
_TENSOR_EXT_CODE = re.compile(rb"EXT_\w{0,40}TENSOR\w{0,40} ?= ?\d")
_DECODED_AS = re.compile(
    rb"msgpack\.(?:decode\([^()]{0,200}type=|Decoder\(\s{0,80}(?:type=)?)(\w+)"
)
_MADE_BY_A_CALL = re.compile(rb"defstruct\(|make_dataclass\([^\0]{0,400}?\b(?:Wire|Message)\b")
# The options of a class statement that only a message has.
WIRE_OPTIONS = ("array_like", "tag", "tag_field", "layout", "family")


class Survey(NamedTuple):
    """What a search found.

    Attributes:
        decoded: Each name that a file gives to msgspec as the type to decode, with that file.
        calls: A place in each file that makes structs by calling a function.
        skipped: How many files were left out, as their structs look like no messages.
        has_own_tensors: The source gives tensors an extension type of their own, so they are not
            `[dtype, shape, data]`.
    """

    paths: list[str]
    decoded: list[tuple[str, str]]
    calls: list[str]
    skipped: int
    has_own_tensors: bool


def survey(files: Files, everything: bool) -> Survey:
    derived: dict[bytes, set[bytes]] = defaultdict(set)
    headers: dict[str, set[bytes]] = defaultdict(set)
    counter = count(1)

    def matches(pattern: re.Pattern[bytes], text: bytes) -> Iterator[re.Match[bytes]]:
        for match in pattern.finditer(text):
            if next(counter) > limits.MAX_SURVEYED_NAMES:
                raise SourceError(
                    f"{files.name}: more classes, bases and aliases than the limit of "
                    f"{limits.MAX_SURVEYED_NAMES:,}"
                )
            yield match

    for path, text in files.contents.items():
        for match in matches(_CLASS, text):
            header = text[match.end() : match.end() + _HEADER_BYTES]
            header = _CLASS.split(_COMMENT.sub(b"", header), 1)[0]
            for word in matches(_WORD, _HEADER_END.split(header, 1)[0]):
                derived[word[0]].add(match[1])
                headers[path].add(word[0])
        for match in matches(_IMPORT_ALIAS, text):
            for word in _WORD.findall(text[max(match.start() - 80, 0) : match.start()])[-1:]:
                derived[word].add(match[1])
        for match in matches(_ASSIGNED_ALIAS, text):
            derived[match[2].rpartition(b".")[2]].add(match[1])
    options = [name.encode() for name in WIRE_OPTIONS]
    marks = [*options, b"Wire", b"Message"] if files.uses_ts_wire() else options
    struct_names = _descendants([b"Struct", *marks], derived)
    paths = [p for p, words in headers.items() if words & struct_names and files.is_exported(p)]
    chosen = paths
    if len(paths) > MANY_FILES and not everything:
        message_names = _descendants(marks, derived)
        chosen = [p for p in paths if headers[p] & message_names or b"msgpack" in files.contents[p]]
    has_own_tensors = any(
        b"msgspec" in text and _TENSOR_EXT_CODE.search(text) for text in files.contents.values()
    )
    decoded = {
        (path, name.decode())
        for path, text in files.contents.items()
        for name in _DECODED_AS.findall(text)
        if files.is_exported(path)
    }
    calls = [
        f"{path}:{len(text[: call.end()].splitlines())}"
        for path, text in files.contents.items()
        if (b"defstruct(" in text or b"make_dataclass(" in text) and files.is_exported(path)
        if (call := _MADE_BY_A_CALL.search(text))
    ]
    skipped = len(paths) - len(chosen)
    return Survey(sorted(chosen), sorted(decoded), calls, skipped, has_own_tensors)


def _descendants(roots: Iterable[bytes], derived: dict[bytes, set[bytes]]) -> set[bytes]:
    found = set(roots)
    queue = list(found)
    for name in queue:
        fresh = derived.get(name, set()) - found
        found |= fresh
        queue += fresh
    return found

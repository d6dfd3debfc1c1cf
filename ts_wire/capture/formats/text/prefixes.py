"""What a logger puts before each line of a record, such as a time, a level and a process id."""

import re

_LONGEST_PREFIX = 400
_PIECE = re.compile(r"\d+|.")
_BRACKETS = dict.fromkeys("[{(", 1) | dict.fromkeys("]})", -1)


def without_prefix(line: str, first: str) -> str:
    """Drop the words at a line's start that the record's first line has too, but for numbers.

    A prefix closes the brackets that it opens. So the start of a value is never taken for one.
    """
    end = depth = 0
    pieces = (_PIECE.finditer(each, 0, _LONGEST_PREFIX) for each in (line, first))
    for ours, theirs in zip(*pieces, strict=False):
        if ours[0] != theirs[0] and not (ours[0].isdigit() and theirs[0].isdigit()):
            break
        depth += _BRACKETS.get(ours[0], 0)
        if ours[0].isspace() and depth == 0:
            end = ours.end()
    return line[end:] if line[:end].strip() else line

"""What mypy makes of a user's program."""

import subprocess
import sys

import ts_wire
from tests.support import ROOT

PROGRAM = """
from dataclasses import dataclass
from typing_extensions import assert_never, assert_type
from ts_wire import *

@dataclass
class Mine(ControlOutput):
    success: bool

assert_type(FlushCacheReqOutput.decode(b""), FlushCacheReqOutput)
assert_type(IsSleepingReqOutput.decode_frames([b""]), IsSleepingReqOutput)
assert_type(FlushCacheReqInput.decode(bytearray()), FlushCacheReqInput)
assert_type(Mine.decode(b""), Mine)
assert_type(SamplingParams.decode(b""), SamplingParams)
assert_type(FlushCacheReqInput.reply_type(), type[FlushCacheReqOutput])
assert_type(Decoder(b"").read(AbortReq), AbortReq)
FlushCacheReqOutput(success="yes")  # wrong
"""


def match(family, tags, mark):
    cases = "".join(f"        case {tag}(): pass\n" for tag in tags)
    return (
        f"def {family.lower()}_{len(tags)}(data: bytes) -> None:\n"
        f"    match {family}.decode(data):\n{cases}"
        f"        case rest: assert_never(rest){mark}\n"
    )


def test_variants_are_exact_and_a_match_is_checked_for_exhaustiveness(tmp_path):
    program = PROGRAM
    for family in "ControlOutput", "ControlRequest":
        tags = [cls.tag() for cls in getattr(ts_wire, "Any" + family).__args__]
        program += match(family, tags, "") + match(family, tags[1:], "  # wrong")
    path = tmp_path / "program.py"
    path.write_text(program)
    command = [sys.executable, "-m", "mypy", "--strict", path]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    reported = [int(line.split(":")[1]) for line in output.splitlines() if ": error:" in line]
    lines = enumerate(program.splitlines(), 1)
    assert reported == [number for number, line in lines if line.endswith("# wrong")], output

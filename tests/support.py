"""Test data, and small helpers that several test modules use."""

import json
from pathlib import Path

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
CAPTURES = DATA / "captures"


def json_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def from_hex(frames):
    return [bytes.fromhex(frame) for frame in frames]


VECTORS = [line for path in sorted(DATA.glob("vectors/*.jsonl")) for line in json_lines(path)]

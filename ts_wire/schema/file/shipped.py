"""The descriptions that ship with the package: the repository's schemas/ folder."""

import functools
from pathlib import Path

from ts_wire.schema.errors import SchemaError
from ts_wire.schema.file.reader import load
from ts_wire.schema.model import Description
from ts_wire.text import quoted

# Oldest first. The last is the current one.
REVISIONS = ("release-0.1.1", "revision-1")
VLLM = "vllm-0.35.0"
NAMES = (*REVISIONS, VLLM)


@functools.cache
def read(name: str) -> Description:
    if name not in NAMES:
        raise SchemaError(f"unknown revision {quoted(name)}; there are {', '.join(NAMES)}")
    package = Path(__file__).resolve().parents[1]
    installed = package / "revisions" / f"{name}.json"
    return load(
        installed if installed.exists() else package.parents[1] / "schemas" / installed.name
    )


def first_release() -> Description:
    return read(REVISIONS[0])

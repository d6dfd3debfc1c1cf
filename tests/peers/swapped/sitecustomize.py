"""With this folder on PYTHONPATH, a stock engine and its children import ts_wire.msgpack.

SWAPPED_CHECK=1 gives every encoder `check=True`. Each process notes in the folder SWAPPED_NOTES
that it has made a coder, so that a test can tell that the swap took effect.
"""

import os
import sys
import types
from functools import partial
from pathlib import Path

import msgspec

from ts_wire import msgpack


def noted(cls, *arguments, **options):
    Path(os.environ["SWAPPED_NOTES"], f"{cls.__name__} {os.getpid()}").touch()
    return cls(*arguments, **options)


check = os.environ["SWAPPED_CHECK"] == "1"
swapped = types.ModuleType("msgspec.msgpack")
swapped.Encoder = partial(noted, msgpack.Encoder, check=check)
swapped.Decoder = partial(noted, msgpack.Decoder)
swapped.encode = partial(msgpack.encode, check=check)
swapped.decode, swapped.Ext = msgpack.decode, msgpack.Ext
msgspec.msgpack = sys.modules["msgspec.msgpack"] = swapped

"""Short cuts in Cython for what runs once for every token or job. They are optional.

A short cut takes the usual case and leaves every other to the Python that it stands in for, so the
results are the same with and without. They are in use whenever the codec's native core is.
"""

import importlib
from functools import cache
from typing import Any

from ts_wire.codec import backends


@cache
def short_cuts() -> Any:
    """Return the compiled module, or None if Python is to do all the work."""
    backend: Any = backends.active
    if backend is backends.load("python"):
        return None
    try:
        return importlib.import_module("ts_wire.client.native.tokens")
    except ModuleNotFoundError:
        return None


def socket_calls() -> Any:
    """Return a module that has `send`, `receive_with_source` and `events`."""
    native = short_cuts()
    if native is not None and native.has_libzmq:
        return native
    return importlib.import_module("ts_wire.sockets.context")


backends.follow(lambda backend: short_cuts.cache_clear())

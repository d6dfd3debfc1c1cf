"""Chooses the back end: the native core if it was built, unless TS_WIRE_BACKEND says otherwise.

The native core runs the fastest kernels for token ids that the CPU has, or those that
TS_WIRE_KERNELS names.
"""

import importlib
import os
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from ts_wire.codec.payloads import Backend

BackendName: TypeAlias = Literal["native", "python"]
_MODULES = {"native": "ts_wire.codec.native.core", "python": "ts_wire.codec.reference"}


def load(name: BackendName) -> Backend:
    backend: Backend = importlib.import_module(_MODULES[name])
    return backend


def _choose() -> BackendName:
    forced = os.environ.get("TS_WIRE_BACKEND", "")
    if forced == "python":
        return "python"
    if forced not in ("", "native"):
        raise ImportError(f"TS_WIRE_BACKEND must be 'native' or 'python', not {forced!r}")
    try:
        core = load("native")
    except ImportError as error:
        if forced:
            raise ImportError(
                "TS_WIRE_BACKEND is 'native', but the native core is not built: "
                "reinstall ts_wire with a C compiler and Python's headers"
            ) from error
        return "python"
    _force_kernels(core, os.environ.get("TS_WIRE_KERNELS", ""))
    return "native"


def _force_kernels(core: Any, name: str) -> None:
    if name in core.kernel_names():
        core.use_kernels(name)
    elif name:
        usable = ", ".join(core.kernel_names())
        raise ImportError(f"TS_WIRE_KERNELS is {name!r}, but this CPU runs only these: {usable}")


BACKEND = _choose()
# Read through the module each time: tests and benchmarks switch it with `use_backend`.
active = load(BACKEND)
# Each of these is called with the back end in use, and puts that one's methods on its classes.
_installers: list[Callable[[Any], None]] = []


def follow(installer: Callable[[Any], None]) -> None:
    """Call `installer` with the back end now, and again whenever that changes."""
    _installers.append(installer)
    installer(active)


def use_backend(name: BackendName) -> None:
    global active
    active = load(name)
    for installer in _installers:
        installer(active)

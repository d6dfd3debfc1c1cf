"""The options of `ts_wire.msgpack`. A back end that is given them reads and writes as msgspec."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class EncodeOptions:
    """The arguments of `msgpack.Encoder`."""

    enc_hook: Callable[[Any], Any] | None = None
    decimal_format: Any = "string"
    uuid_format: Any = "canonical"
    order: str | None = None
    check: bool = False


@dataclass(frozen=True, slots=True)
class DecodeOptions:
    """The hooks of `msgpack.Decoder`.

    Attributes:
        only_checks: All that matters is whether the bytes fit the type. Each struct and custom
            value decodes to None, so no hook or `__post_init__` runs, and a Fault is left unplaced.
    """

    dec_hook: Callable[[Any, Any], Any] | None = None
    ext_hook: Callable[[int, memoryview], Any] | None = None
    only_checks: bool = False

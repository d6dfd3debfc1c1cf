"""ts_wire against the released engine's codec. Any difference but the deliberate ones fails."""

import datetime
import enum
import re
from collections.abc import Sequence
from typing import Any

import ts_wire
from fuzz.differential import Refusal, check_decode
from ts_wire.codec.annotations import struct_of
from ts_wire.messages.catalog import STRUCTS

_REVISION_1_FIELDS = (
    r"^(UpdateWeightFromDiskReqInput\.flush_cache"
    r"|EngineCoreReadyResponse\.(capabilities|positional_layouts)"
    r"|BatchTokenIDOutSlim\.(finish_reason_details|spec_|accept_|input_to|output_top_))"
)
# By the name that docs/fuzzing.md gives each difference: the error of the side that refuses.
ONLY_THE_ENGINE_REFUSES = {
    "Ext types": r"Extension type code|[Tt]imestamp",
    "Big-endian tensors": r"byte order",
    "Shared-memory dtype": r"module 'torch' has no attribute|Expected `(torch\.)?dtype`",
    "Keys of a map struct": r"Expected `str`.* at `key` in",
}
ONLY_WE_REFUSE = {
    "Limits": r"\(Limits\.max_",
    "Malformed tensors": r"expected (tensor \[|ext type 3|a shape)|\.shape\[|frame index|a shape "
    r"|unsupported dtype|but the data has",
    "Fields that the engine skips": _REVISION_1_FIELDS
    + r"|^[^:]*: (str is not valid|expected a map)",
}
# The engine rewrites these while decoding, unless `is_normalized` is set.
_NORMALISED = {"temperature", "top_k", "seed", "stop_strs", "stop_token_ids"}


def engine_class(engine: Any, cls: type[ts_wire.Wire]) -> Any:
    """Return the engine's class, or None if release 0.1.1 has none."""
    return getattr(engine, "Wire" + cls.tag(), None) or getattr(engine, cls.tag(), None)


def shared_classes(engine: Any) -> list[type[ts_wire.Wire]]:
    return [cls for cls in STRUCTS.values() if engine_class(engine, cls) is not None]


def compare(engine: Any, cls: type[ts_wire.Wire], frames: Sequence[bytes]) -> str:
    """Return "same", "both refuse" or the name of a deliberate difference."""
    ours = check_decode(cls, frames)
    try:
        theirs = engine.MsgpackDecoder(engine_class(engine, cls)).decode(list(frames))
    except Exception as error:
        if isinstance(ours, Refusal):
            return "both refuse"
        return _difference(ONLY_THE_ENGINE_REFUSES, str(error))
    if isinstance(ours, Refusal):
        return _difference(ONLY_WE_REFUSE, ours.text)
    _assert_same(ours, theirs)
    if len(struct_of(cls.__wire__).fields) == len(theirs.__struct_fields__):
        try:
            written = [bytes(frame) for frame in engine.MsgpackEncoder().encode(theirs)]
        except RuntimeError as error:
            assert "stride" in str(error)  # it cannot send an empty tensor that came from NumPy
            return "same"
        assert cls.decode_frames(written).encode_frames() == written
    return "same"


def _difference(differences: dict[str, str], error: str) -> str:
    for name, pattern in differences.items():
        if re.search(pattern, error):
            return name
    raise AssertionError(f"only one side refuses: {error}")


def _assert_same(ours: Any, theirs: Any) -> None:
    if isinstance(ours, ts_wire.Wire):
        skipped = _NORMALISED if getattr(ours, "is_normalized", True) is False else set()
        for name in set(theirs.__struct_fields__) - skipped:
            _assert_same(getattr(ours, name), getattr(theirs, name))
    elif isinstance(ours, ts_wire.TensorHandle):
        assert ts_wire.TensorHandle.from_array(theirs) == ts_wire.TensorHandle.from_array(
            ours.to_torch()
        )
        assert ts_wire.TensorHandle.from_array(theirs).data == ours.data
    elif isinstance(ours, ts_wire.Ext):
        assert isinstance(theirs, datetime.datetime) if ours.code == -1 else ours.data == theirs
    elif isinstance(theirs, set):
        assert set(ours) == theirs
    elif isinstance(ours, dict):
        _assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, (list, tuple)):
        assert type(ours) is type(theirs)
        for pair in zip(ours, theirs, strict=True):
            _assert_same(*pair)
    elif isinstance(ours, enum.Enum):
        assert ours.value == theirs.value
    elif type(theirs).__name__ == "dtype":
        assert ts_wire.TensorHandle(ours, [0], b"").to_torch().dtype is theirs
    else:
        assert repr(int(ours) if isinstance(ours, ts_wire.FrameRef) else ours) == repr(theirs)

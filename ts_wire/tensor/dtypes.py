"""The dtype names that travel on the wire: torch's names and NumPy's type strings."""

from typing import NamedTuple

from ts_wire.errors import TensorError
from ts_wire.text import quoted


class DType(NamedTuple):
    torch_name: str
    itemsize: int
    numpy_code: str | None  # None where NumPy needs ml_dtypes, or has no such type
    big_endian: bool = False


_SHARED_WITH_NUMPY = {
    "bool": "b1",
    **{f"int{8 * size}": f"i{size}" for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}": f"u{size}" for size in (1, 2, 4, 8)},
    **{f"float{8 * size}": f"f{size}" for size in (2, 4, 8)},
    **{f"complex{8 * size}": f"c{size}" for size in (8, 16)},
}
_TORCH_ONLY_SIZES = {
    "bfloat16": 2,
    "complex32": 4,
    "float8_e4m3fn": 1,
    "float8_e4m3fnuz": 1,
    "float8_e5m2": 1,
    "float8_e5m2fnuz": 1,
    "float8_e8m0fnu": 1,
    "float4_e2m1fn_x2": 1,
}
_TORCH_ALIASES = {
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "short": "int16",
    "int": "int32",
    "long": "int64",
}


def _all_dtypes() -> dict[str, DType]:
    dtypes = {name: DType(name, size, None) for name, size in _TORCH_ONLY_SIZES.items()}
    for name, code in _SHARED_WITH_NUMPY.items():
        size = int(code[1:])
        dtypes[name] = dtypes["<" + code] = DType(name, size, "<" + code)
        dtypes[">" + code] = DType(name, size, ">" + code, big_endian=size > 1)
        if size == 1:
            dtypes["|" + code] = dtypes[name]
    return dtypes | {alias: dtypes[name] for alias, name in _TORCH_ALIASES.items()}


DTYPES = _all_dtypes()


def find_dtype(name: str) -> DType:
    dtype = DTYPES.get(name)
    if dtype is None:
        raise TensorError(
            f"unsupported dtype {quoted(name)}: expected a torch name such as 'bfloat16', "
            "or a numeric NumPy type string such as '<f4'"
        )
    return dtype

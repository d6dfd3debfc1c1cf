"""`TensorHandle`: a tensor as the wire carries it."""

import math
import operator
from collections.abc import Iterable
from typing import Any, final

from ts_wire.buffers import Buffer, byte_view
from ts_wire.errors import TensorError
from ts_wire.tensor import arrays
from ts_wire.tensor.dtypes import DType, find_dtype
from ts_wire.text import counted, quoted

MAX_DIMENSIONS = 64
_DLPACK_CPU = (1, 0)
_COMPARED_AT_ONCE = 1 << 20


def checked_shape(shape: Iterable[int]) -> tuple[int, ...]:
    try:
        given = tuple(shape)
        sizes = tuple(map(operator.index, given))
    except TypeError:
        raise TensorError("a shape is a sequence of integers") from None
    if len(sizes) > MAX_DIMENSIONS:
        raise TensorError(f"a shape has at most {MAX_DIMENSIONS} dimensions, not {len(sizes):,}")
    for size, original in zip(sizes, given, strict=True):
        if not 0 <= size < 1 << 63 or isinstance(original, bool):
            raise TensorError(f"a shape cannot have a dimension of {quoted(original)}")
    return sizes


@final
class TensorHandle:
    """A dtype, a shape and the C-order bytes that fill it.

    The handle shares the buffer that it is given and keeps it alive. Two handles are equal if
    their dtype names, shapes and bytes are.

    Raises:
        TensorError: The dtype is unknown, or the bytes do not fill the shape exactly.
    """

    __slots__ = ("_data", "_dtype", "_shape")

    def __init__(self, dtype: str, shape: Iterable[int], data: Buffer) -> None:
        self._dtype = str(dtype) if isinstance(dtype, str) else arrays.dtype_name(dtype) or ""
        itemsize = find_dtype(self._dtype or repr(dtype)).itemsize
        self._shape = checked_shape(shape)
        try:
            self._data = byte_view(data)
        except TypeError as error:
            raise TensorError(f"data: {error}") from None
        needed = self.size * itemsize
        if needed != self._data.nbytes:
            raise TensorError(
                f"{self._dtype} of shape {list(self._shape)} takes "
                f"{counted(needed, 'byte') if needed < 1 << 64 else 'over 2**64 bytes'}, "
                f"but the data has {self._data.nbytes:,}"
            )

    @classmethod
    def from_array(cls, array: Any) -> "TensorHandle":
        """Wrap a NumPy array or a torch tensor.

        Its memory is shared if it is contiguous, little-endian and on the CPU, and copied if not.
        """
        return array if isinstance(array, cls) else cls(*arrays.take_apart(array))

    @property
    def dtype(self) -> str:
        """A torch name such as `bfloat16`, or a NumPy type string such as `<f4`."""
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each dimension. An empty shape holds one element."""
        return self._shape

    @property
    def data(self) -> memoryview:
        """The bytes, read-only if the shared buffer is."""
        # A view of its own, so that a caller who releases it does not break the handle.
        return self._data[:]

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        """The number of bytes."""
        return self._data.nbytes

    @property
    def device(self) -> str:
        """The device that holds the bytes: `cpu`, since sockets carry host memory."""
        return "cpu"

    def share(self) -> "TensorHandle":
        """Return another handle on the same bytes."""
        return TensorHandle(self._dtype, self._shape, self._data)

    def to_numpy(self) -> Any:
        """Return a NumPy array on the same bytes, read-only if they are."""
        return arrays.as_numpy(find_dtype(self._dtype), self._shape, self.data)

    def to_torch(self, device: Any = None) -> Any:
        """Return a torch tensor, on `device` if one is given.

        On the CPU it shares the bytes, unless they are read-only, unaligned or big-endian.
        """
        tensor = arrays.as_torch(find_dtype(self._dtype), self._shape, self.data)
        return tensor if device is None else tensor.to(device)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        array = self.to_numpy()
        if dtype is not None and array.dtype != dtype:
            if copy is False:
                raise TensorError(f"changing {self._dtype} to {dtype} needs a copy")
            return array.astype(dtype)
        return array.copy() if copy else array

    def __dlpack__(self, **options: Any) -> Any:
        dtype = find_dtype(self._dtype)
        obstacle = self._obstacle_to_sharing(dtype)
        if obstacle and options.get("copy") is False:
            raise BufferError(f"these bytes are {obstacle}, so they can only be exported as a copy")
        if dtype.numpy_code is None:
            return self.to_torch().__dlpack__(**options)
        array = self.to_numpy()
        if obstacle or not self.nbytes:
            array = array.astype(array.dtype.newbyteorder("="))
        return array.__dlpack__(**options)

    def _obstacle_to_sharing(self, dtype: DType) -> str | None:
        # Some consumers ignore DLPack's read-only flag, and all assume aligned elements.
        if not self.nbytes:
            return None
        if self._data.readonly:
            return "read-only"
        if dtype.big_endian:
            return "big-endian"
        return "unaligned" if arrays.address_of(self._data) % dtype.itemsize else None

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorHandle):
            return NotImplemented
        # Comparing views goes element by element; comparing bytes is a memcmp.
        step = _COMPARED_AT_ONCE
        return (self._dtype, self._shape) == (other._dtype, other._shape) and all(
            self._data[at : at + step].tobytes() == other._data[at : at + step].tobytes()
            for at in range(0, self.nbytes, step)
        )

    def __copy__(self) -> "TensorHandle":
        return self.share()

    def __reduce__(self) -> tuple[Any, ...]:
        data = bytes(self._data) if self._data.readonly else bytearray(self._data)
        return TensorHandle, (self._dtype, self._shape, data)

    def __repr__(self) -> str:
        size = counted(self.nbytes, "byte")
        return f"TensorHandle(dtype={self._dtype!r}, shape={self._shape}, data=<{size}>)"

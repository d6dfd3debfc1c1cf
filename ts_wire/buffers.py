"""Flat byte views of whatever holds bytes."""

from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from typing_extensions import Buffer as _Buffer

    Buffer: TypeAlias = _Buffer
else:
    Buffer = bytes | bytearray | memoryview


def byte_view(data: Buffer) -> memoryview:
    """Return `data` as one-dimensional unsigned bytes, copying only if it is strided.

    Raises:
        TypeError: `data` holds no bytes, or holds pointers to Python objects.
    """
    try:
        view = memoryview(data)
    except (TypeError, ValueError, BufferError):
        raise TypeError(f"expected a bytes-like object, got {type(data).__name__}") from None
    if view.format == "O":
        raise TypeError("expected a bytes-like object, got an array of Python objects")
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())

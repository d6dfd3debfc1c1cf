"""Conversions between raw bytes and NumPy arrays or torch tensors."""

import importlib
import sys
from types import ModuleType
from typing import Any

from ts_wire.errors import TensorError
from ts_wire.tensor.dtypes import DTYPES, DType, find_dtype


def is_instance(value: object, module_name: str, class_name: str) -> bool:
    """Test for a class of another library without importing it: unimported, it has no instances."""
    cls = getattr(sys.modules.get(module_name), class_name, None)
    return isinstance(cls, type) and isinstance(value, cls)


def is_array(value: object) -> bool:
    return is_instance(value, "numpy", "ndarray") or is_instance(value, "torch", "Tensor")


def dtype_name(value: object) -> str | None:
    """Return the torch-style name of a torch or NumPy dtype object, or None for anything else."""
    if is_instance(value, "torch", "dtype") or is_instance(value, "numpy", "dtype"):
        return str(value).removeprefix("torch.")
    return None


def take_apart(array: Any) -> tuple[str, tuple[int, ...], memoryview]:
    """Return an array's wire dtype, shape and little-endian C-order bytes, shared if possible."""
    if is_instance(array, "torch", "Tensor"):
        return _take_torch_apart(array)
    if is_instance(array, "numpy.ma", "MaskedArray"):
        raise TensorError("the wire has no masks: fill the masked array first")
    if is_instance(array, "numpy", "ndarray"):
        return _take_numpy_apart(array)
    raise TensorError(f"expected a NumPy array or a torch tensor, got {type(array).__name__}")


def _take_numpy_apart(array: Any) -> tuple[str, tuple[int, ...], memoryview]:
    numpy = sys.modules["numpy"]
    little_endian = array.dtype.newbyteorder("<") if array.dtype.str[0] == ">" else array.dtype
    from_ml_dtypes = array.dtype.type.__module__.startswith("ml_dtypes")
    name = array.dtype.name if from_ml_dtypes else little_endian.str
    find_dtype(name)
    flat = numpy.ascontiguousarray(array, dtype=little_endian).reshape(-1)
    return name, array.shape, flat.view(numpy.uint8).data


def _take_torch_apart(tensor: Any) -> tuple[str, tuple[int, ...], memoryview]:
    torch = sys.modules["torch"]
    name = str(tensor.dtype).removeprefix("torch.")
    find_dtype(name)
    _require("numpy", "sending a torch tensor")
    try:
        dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        # A contiguous tensor of one element or none can still have a stride other than 1.
        flat = dense.as_strided((dense.numel(),), (1,))
        return name, tuple(tensor.shape), flat.view(torch.uint8).numpy().data
    except (RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise TensorError(f"the tensor has no dense bytes to send: {cause}") from error


def as_numpy(dtype: DType, shape: tuple[int, ...], data: memoryview) -> Any:
    numpy = _require("numpy", "making an array")
    numpy_dtype = dtype.numpy_code or getattr(
        _require("ml_dtypes", f"a NumPy array of {dtype.torch_name}"), dtype.torch_name, None
    )
    if numpy_dtype is None:
        raise TensorError(f"NumPy has no {dtype.torch_name}: use to_torch()")
    try:
        return numpy.frombuffer(data, dtype=numpy_dtype).reshape(shape)
    except ValueError as error:
        raise TensorError(f"NumPy cannot hold shape {list(shape)}: {error}") from error


def as_torch(dtype: DType, shape: tuple[int, ...], data: memoryview) -> Any:
    torch = _require("torch", "making a torch tensor")
    torch_dtype = getattr(torch, dtype.torch_name, None)
    if torch_dtype is None:
        raise TensorError(f"torch {torch.__version__} has no {dtype.torch_name}")
    if not data.nbytes:
        try:
            return torch.empty(shape, dtype=torch_dtype, device="cpu")
        except RuntimeError as error:
            raise TensorError(f"torch cannot hold shape {list(shape)}") from error
    if dtype.big_endian:
        data = little_endian_bytes(dtype, data)
    # torch has no read-only tensors, and its kernels assume aligned elements.
    flat = torch.frombuffer(bytearray(data) if data.readonly else data[:], dtype=torch.uint8)
    if flat.data_ptr() % dtype.itemsize:
        flat = flat.clone()
    return flat.view(torch_dtype).view(shape)


def address_of(data: memoryview) -> int:
    """Return where bytes lie in memory. They must be writable, and at least one."""
    import ctypes

    return ctypes.addressof(ctypes.c_char.from_buffer(data))


def little_endian_bytes(dtype: DType, data: memoryview) -> memoryview:
    return _take_numpy_apart(as_numpy(dtype, (-1,), data))[2] if dtype.big_endian else data


def integer_view(array: Any) -> memoryview | None:
    """Return a one-dimensional integer array as a typed view, or None for any other array."""
    name = dtype_name(array.dtype) or ""
    dtype = DTYPES.get(name)
    if array.ndim != 1 or dtype is None or "int" not in dtype.torch_name:
        return None
    data = take_apart(array)[2]
    code = {1: "b", 2: "h", 4: "i", 8: "q"}[dtype.itemsize]
    typed: Any = code.upper() if dtype.torch_name.startswith("u") else code
    return data.cast(typed) if data.nbytes and sys.byteorder == "little" else None


def _require(module_name: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise TensorError(f"{purpose} needs {module_name}: pip install {module_name}") from error

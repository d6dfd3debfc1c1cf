"""POSIX shared-memory segments that outlive the process that made them.

`multiprocessing.shared_memory` is not used: before Python 3.13 its resource tracker warns about,
and unlinks, every segment that a process has opened when that process exits.
"""

import importlib
import mmap
import os
from typing import Any

from ts_wire.errors import TensorError
from ts_wire.tensor.arrays import address_of
from ts_wire.text import counted, quoted

# The same on Linux, macOS and the BSDs. The mmap module does not name it.
_MAP_FIXED = 0x10


def create_segment(data: memoryview) -> str:
    """Copy `data` into a new segment that only this user can open, and return its name."""
    name = "psm_" + os.urandom(8).hex()
    size = max(data.nbytes, 1)  # an empty segment cannot be mapped
    try:
        descriptor = _posix().shm_open(_path(name), os.O_CREAT | os.O_EXCL | os.O_RDWR, mode=0o600)
        try:
            os.ftruncate(descriptor, size)
            if hasattr(os, "posix_fallocate"):
                # Turns a full /dev/shm into an error here, instead of a SIGBUS while copying.
                os.posix_fallocate(descriptor, 0, size)
            with mmap.mmap(descriptor, size) as mapping:
                mapping[: data.nbytes] = data
        except BaseException:
            unlink_segment(name)
            raise
        finally:
            os.close(descriptor)
    except OSError as error:
        raise TensorError(
            f"cannot create a shared-memory segment of {counted(size, 'byte')}: {error.strerror}"
        ) from error
    return name


def map_segment(name: str, size: int) -> memoryview:
    """Map the first `size` bytes of a segment. Writes stay private to this mapping."""
    try:
        descriptor = _posix().shm_open(_path(name), os.O_RDONLY | os.O_NONBLOCK, mode=0)
        try:
            available = os.fstat(descriptor).st_size
            if available < size:
                raise TensorError(
                    f"shared-memory segment {quoted(name)} is too short: it has "
                    f"{counted(available, 'byte')}, and the tensor takes {size:,}"
                )
            return memoryview(_map_privately(descriptor, size) if size else b"")
        finally:
            os.close(descriptor)
    except FileNotFoundError:
        raise TensorError(
            f"shared-memory segment {quoted(name)} does not exist: "
            "it was unlinked already, or published on another host"
        ) from None
    except OSError as error:
        raise TensorError(
            f"cannot open shared-memory segment {quoted(name)}: {error.strerror}"
        ) from error


def _map_privately(descriptor: int, size: int) -> mmap.mmap:
    """Map a file without keeping a descriptor open, as `mmap.mmap` does before Python 3.13.

    The file takes the place of an anonymous mapping, whose object then owns and unmaps it.
    """
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    address = address_of(memoryview(mapping))
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    if libc.mmap(address, size, protection, flags, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapping


def unlink_segment(name: str) -> None:
    try:
        _posix().shm_unlink(_path(name))
    except FileNotFoundError:
        pass  # another reader got there first
    except OSError as error:
        raise TensorError(
            f"cannot unlink shared-memory segment {quoted(name)}: {error.strerror}"
        ) from error


def _path(name: str) -> str:
    bare = name.removeprefix("/")
    if bare in ("", ".", "..") or "/" in bare or not bare.isprintable():
        raise TensorError(f"{quoted(name)} is not the name of a shared-memory segment")
    return "/" + bare


def _posix() -> Any:
    try:
        return importlib.import_module("_posixshmem")
    except ImportError as error:
        raise TensorError("this platform has no POSIX shared memory") from error

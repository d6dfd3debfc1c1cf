"""The Python files of a source tree, an installed package, a wheel or an sdist."""

import importlib.util
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from ts_wire.schema import limits
from ts_wire.schema.errors import SourceError

# Tests declare look-alikes, and builds and environments hold copies.
_NOT_THE_ENGINE = {"test", "tests", "site-packages", "node_modules", "__pycache__"}
_NOT_UNLESS_A_PACKAGE = {"build", "dist"}
_ARCHIVE_ERRORS = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError),
    *(RuntimeError, ValueError),  # an encrypted member, an unknown compression, a broken name
)


@dataclass(slots=True)
class Files:
    """A source's files, by a path whose first part is the folder or package that holds them.

    Attributes:
        focus: Only paths that start with this are exported. Imports reach the rest.
        borrowed: The files that are ts_wire's, not the source's.
        unread: What was passed over, though it may hold Python.
    """

    name: str
    focus: str = ""
    contents: dict[str, bytes] = field(default_factory=dict)
    size: int = 0
    borrowed: set[str] = field(default_factory=set)
    unread: list[str] = field(default_factory=list)

    def uses_ts_wire(self) -> bool:
        return any(b"ts_wire" in text for text in self.contents.values())

    def borrow_own_messages(self) -> None:
        """Add ts_wire's declarations, which the source's classes may hold or derive from."""
        package = Path(__file__).resolve().parents[2]
        if not any(f"/{path}".endswith("/ts_wire/wire.py") for path in self.contents):
            for path in package / "__init__.py", *sorted(package.glob("messages/*.py")):
                name = path.relative_to(package.parent).as_posix()
                self.contents[name] = path.read_bytes()
                self.borrowed.add(name)

    def add(self, path: str, file: IO[bytes]) -> None:
        data = self.contents[path] = file.read(limits.MAX_SOURCE_FILE_BYTES + 1)
        self.size += len(data)
        if len(data) > limits.MAX_SOURCE_FILE_BYTES:
            most = limits.MAX_SOURCE_FILE_BYTES >> 20
            raise SourceError(f"{self.name}: {path!r} is larger than the limit of {most} MiB")
        if self.size > limits.MAX_SOURCE_BYTES or len(self.contents) > limits.MAX_SOURCE_FILES:
            raise SourceError(
                f"{self.name}: more Python than the limit of {limits.MAX_SOURCE_FILES:,} files "
                f"or {limits.MAX_SOURCE_BYTES >> 20:,} MiB"
            )

    def is_exported(self, path: str) -> bool:
        if path in self.borrowed:
            return False
        if path != self.focus and not path.startswith(f"{self.focus}/".lstrip("/")):
            return False
        parts = path.split("/")
        parts_in_focus = len(self.focus.split("/")) if self.focus else 0
        return not any(
            parts[at] in _NOT_THE_ENGINE
            or (
                parts[at] in _NOT_UNLESS_A_PACKAGE
                and "/".join([*parts[: at + 1], "__init__.py"]) not in self.contents
            )
            for at in range(parts_in_focus, len(parts) - 1)
        )


def read_source(source: str | os.PathLike[str]) -> Files:
    path = Path(source)
    try:
        if not os.fspath(source) or not path.exists():
            return _installed(os.fspath(source))
        if path.is_dir() or path.suffix == ".py":
            return _tree(Path(os.path.abspath(path)))
        return _archive(path)
    except OSError as error:
        raise SourceError(f"{error.filename or path}: {error.strerror or error}") from error
    except _ARCHIVE_ERRORS as error:
        raise SourceError(f"{path}: cannot be unpacked: {error}") from error
    except MemoryError:  # a tar header that claims gigabytes
        raise SourceError(f"{path}: cannot be unpacked: it does not fit in memory") from None


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith((".whl", ".zip", ".tar.gz", ".tgz", ".tar"))


def _installed(name: str) -> Files:
    top, *inner = name.replace("-", "_").split(".")
    # Finding a top-level name imports nothing. Finding a dotted one would run its parents.
    is_module_name = all(part.isidentifier() for part in (top, *inner))
    spec = importlib.util.find_spec(top) if is_module_name else None
    places = [] if spec is None else list(spec.submodule_search_locations or [spec.origin or ""])
    files = Files(name, focus="/".join([top, *inner]))
    for place in map(Path, places):
        if place.is_dir():
            _add_folder(files, place, top)
        elif place.suffix == ".py":
            _add_file(files, place, f"{top}.py")
    if f"{files.focus}.py" in files.contents:
        files.focus += ".py"
    if not any(map(files.is_exported, files.contents)):
        raise SourceError(f"{name or repr(name)}: no such file, folder or installed package")
    return files


def _tree(path: Path) -> Files:
    top = path
    while (top.parent / "__init__.py").exists() and top != top.parent:
        top = top.parent
    files = Files(path.name, focus=path.relative_to(top.parent).as_posix())
    if top.is_dir():
        _add_folder(files, top, top.name)
    else:
        # A script's imports start in its folder.
        for sibling in sorted(top.parent.glob("*.py")):
            _add_file(files, sibling, sibling.name)
    return files


def _add_folder(files: Files, top: Path, name: str) -> None:
    for path in _python_files(top):
        _add_file(files, path, f"{name}/{path.relative_to(top).as_posix()}")


def _add_file(files: Files, path: Path, name: str) -> None:
    if path.is_file():
        with path.open("rb") as file:
            files.add(name, file)
    elif files.is_exported(name):
        reason = "a link to a folder" if path.is_dir() else "a dangling link, or no regular file"
        files.unread.append(f"{name}: not read: it is {reason}")


def _python_files(top: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    for folder, subfolders, names in os.walk(top, onerror=refuse):
        subfolders[:] = sorted(
            name
            for name in subfolders
            if not name.startswith(".")
            and not any(Path(folder, name, mark).exists() for mark in ("pyvenv.cfg", "conda-meta"))
        )
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(".py"))
        # The walk does not follow these, as they may lead in a circle.
        links = (Path(folder, name) for name in subfolders if Path(folder, name).is_symlink())
        yield from (link for link in links if not link.resolve().is_relative_to(top.resolve()))


def _archive(path: Path) -> Files:
    release = re.match(r"(.+?)-(\d[^-]*?)(-|\.tar|\.tgz|\.zip)", path.name)
    files = Files(f"{release[1]} {release[2]}" if release else path.name)
    if zipfile.is_zipfile(path):
        _add_zip(files, path)
    elif tarfile.is_tarfile(path):
        _add_tar(files, path)
    else:
        raise SourceError(f"{path}: not a folder, a Python file, a wheel or an sdist")
    return files


def _add_zip(files: Files, path: Path) -> None:
    with zipfile.ZipFile(path) as wheel:
        for entry in wheel.infolist():
            if not entry.filename.endswith(".py"):
                continue
            # zipfile unpacks the other methods with no bound on the result.
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{entry.filename!r} is not deflated, as a wheel's files are")
            with wheel.open(entry) as file:
                files.add(entry.filename, file)


def _add_tar(files: Files, path: Path) -> None:
    with tarfile.open(path) as sdist:
        for count, member in enumerate(sdist, 1):
            is_too_long = member.offset_data + member.size > limits.MAX_TAR_BYTES
            if is_too_long or count > limits.MAX_SOURCE_FILES:
                raise SourceError(
                    f"{files.name}: unpacks to more than the limit of "
                    f"{limits.MAX_TAR_BYTES >> 30} GiB or {limits.MAX_SOURCE_FILES:,} files"
                )
            is_python = member.isfile() and member.name.endswith(".py")
            if is_python and (content := sdist.extractfile(member)):
                files.add(member.name.removeprefix("./"), content)

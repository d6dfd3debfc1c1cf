"""Finds the source of the vLLM that a process runs, to read its messages by. Nothing is imported.

The process may be in another container, so its files are reached through /proc/PID/root.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.capture.message import CapturedMessage
from ts_wire.capture.tracing import processes
from ts_wire.observer.findings import Findings
from ts_wire.schema import Schema, SchemaError, export
from ts_wire.wording import printable

_PACKAGE, _MESSAGES = "vllm", "v1/engine/__init__.py"
_MESSAGES_LOOKED_AT = 64
_OWN_LIBRARY = re.compile(rf" (/.*)/{_PACKAGE}/[^/\n]*\.so$", re.MULTILINE)
_SITE = re.compile(r" (/.*?/(?:site|dist)-packages)/")


class InstalledSchemas:
    """The schema of each traced process that runs vLLM. Reading a source takes seconds."""

    def __init__(self, findings: Findings) -> None:
        self._findings, self._catalog = findings, Catalog()
        self._by_process: dict[int, Schema | None] = {}
        self._by_folder: dict[tuple[int, int, int], Schema | None] = {}
        self._looks: Counter[int] = Counter()

    def prepare(self, pid: int) -> None:
        """Before tracing a process: read its source now if its command line speaks of vLLM."""
        if _PACKAGE in processes.read(pid, "cmdline").lower():
            self._by_process[pid] = self._read(pid)

    def forget(self, pid: int) -> None:
        self._by_process.pop(pid, None)
        self._looks.pop(pid, None)

    def schema_for(self, pid: int, message: CapturedMessage) -> Schema | None:
        """A program of any name may hold vLLM as a library, which its first messages show."""
        if pid not in self._by_process and self._looks[pid] < _MESSAGES_LOOKED_AT:
            self._looks[pid] += 1
            if self._catalog.dialect_of(message).name == _PACKAGE:
                self._by_process[pid] = self._read(pid)
        return self._by_process.get(pid)

    def _read(self, pid: int) -> Schema | None:
        folder = package_of(pid)
        if folder is None:
            return None
        try:
            # Each process reaches the same file by a path of its own.
            file = os.stat(folder / _MESSAGES)
            key = file.st_dev, file.st_ino, file.st_mtime_ns
            if key not in self._by_folder:
                self._by_folder[key] = None
                self._by_folder[key] = export(folder)
            return self._by_folder[key]
        except (OSError, SchemaError) as error:
            text = f"cannot read the vLLM of {processes.name_of(pid)}: {printable(str(error))}"
            self._findings.remark("unread-source", text)
            return None


def package_of(pid: int) -> Path | None:
    """Return the package's folder, as this process reaches it."""
    for folder in _import_path(pid):
        if os.path.isfile(folder / _PACKAGE / _MESSAGES):
            return folder / _PACKAGE
    return None


def _import_path(pid: int) -> Iterator[Path]:
    """Yield the folders in which the process looks for a package, in Python's order."""

    def reach(path: str) -> Path:
        return Path(f"/proc/{pid}/{'root' if path.startswith('/') else 'cwd'}", path.lstrip("/"))

    # A compiled part of the package, if one is loaded, leaves no doubt.
    libraries = processes.read(pid, "maps")
    yield from map(reach, _OWN_LIBRARY.findall(libraries)[:1])
    # A title overwrites the command line and the environment. The parent's are the same.
    started = pid
    while "::" in processes.words_of(started)[0]:
        started = int(processes.status(started, "PPid") or 0)
    program, *words = processes.words_of(started)
    script = next((each for each in words if each in ("-m", "-c") or each[:1] != "-"), "")
    yield reach(os.path.dirname(script))
    for variable in processes.read(started, "environ").split("\0"):
        if variable.startswith("PYTHONPATH="):
            yield from map(reach, variable.partition("=")[2].split(":"))
    environment = reach(os.path.dirname(os.path.dirname(program)))
    sites = [*environment.glob("lib/python3*/site-packages"), *map(reach, _SITE.findall(libraries))]
    for site in dict.fromkeys(sites):
        yield site
        for record in site.glob(f"{_PACKAGE}-*.dist-info/direct_url.json"):
            if os.path.isfile(record) and (checkout := _checkout_in(record)):
                yield reach(checkout)


def _checkout_in(record: Path) -> str | None:
    """Return the folder of an editable install."""
    try:
        return unquote(urlsplit(str(json.loads(record.read_bytes())["url"])).path)
    except (OSError, ValueError, LookupError, TypeError):
        return None

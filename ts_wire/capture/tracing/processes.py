"""What /proc tells of running processes. Of one that has ended it tells nothing, with no error."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ts_wire.wording import clipped, printable

# libzmq does all its socket I/O on these threads, so the others can run untraced.
_ZMQ_THREAD = "ZMQbg/IO/"
# vLLM and TokenSpeed give their processes titles such as VLLM::EngineCore_DP1.
_ENGINE_TITLE = re.compile(r"\S*::(?:EngineCore|scheduler)(?:\S*_(?:DP|dp)(?P<rank>\d{1,5}))?")
_HELPER_TITLE = re.compile(r"\S*::(?:Worker|DPCoordinator|data_parallel_controller)")
_SOCKET_LINK = re.compile(r"socket:\[(\d+)\]")


def read(pid: int, name: str) -> str:
    try:
        return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes())
    except OSError:
        return ""


def status(pid: int, key: str) -> str:
    """Return the first word of a line in the status of a process or thread."""
    match = re.search(rf"^{key}:\s*(\S+)", read(pid, "status"), re.MULTILINE)
    return match[1] if match else ""


def is_alive(pid: int) -> bool:
    return status(pid, "State") not in ("", "Z", "X")


def is_stopped(pid: int) -> bool:
    """A signal such as SIGSTOP has stopped it."""
    return status(pid, "State") == "T"


def words_of(pid: int) -> list[str]:
    """Return its command line, or the title that it has put there."""
    return read(pid, "cmdline").rstrip("\0").split("\0")


def name_of(pid: int) -> str:
    title = words_of(pid)[0].strip()
    name = title if "::" in title else read(pid, "comm").strip()
    return f"process {pid} ({printable(clipped(name, 40))})" if name else f"process {pid}"


def is_engine(pid: int) -> bool:
    return _ENGINE_TITLE.match(words_of(pid)[0]) is not None


def is_behind_frontend(pid: int) -> bool:
    """By its title it is an engine, or one of the processes that serve engines."""
    return is_engine(pid) or _HELPER_TITLE.match(words_of(pid)[0]) is not None


def rank_of(pid: int) -> int | None:
    """Return the data-parallel rank in an engine's title."""
    match = _ENGINE_TITLE.match(words_of(pid)[0])
    return int(match["rank"]) if match and match["rank"] else None


def threads_of(pid: int) -> list[int]:
    return _numbers_in(f"/proc/{pid}/task")


def zmq_threads(pid: int) -> list[int]:
    names = {thread: read(pid, f"task/{thread}/comm") for thread in threads_of(pid)}
    return [thread for thread, name in names.items() if name.startswith(_ZMQ_THREAD)]


def family_of(pids: Iterable[int]) -> list[int]:
    """Return those of the processes that are alive, then their descendants, without this one's."""
    found = dict.fromkeys(pids)
    for pid in (queue := list(found)):
        for thread in threads_of(pid) if pid != os.getpid() else ():
            for child in map(int, read(pid, f"task/{thread}/children").split()):
                if child not in found:
                    found[child] = None
                    queue.append(child)
    return [pid for pid in found if pid != os.getpid() and is_alive(pid)]


def everybody() -> list[int]:
    return _numbers_in("/proc")


def sockets_of(pid: int) -> Iterator[tuple[int, int]]:
    """Yield the descriptor and the inode of each of its sockets."""
    for fd in _numbers_in(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            if match := _SOCKET_LINK.fullmatch(os.readlink(f"/proc/{pid}/fd/{fd}")):
                yield fd, int(match[1])


def _numbers_in(folder: str) -> list[int]:
    try:
        return sorted(int(name) for name in os.listdir(folder) if name.isdecimal())
    except OSError:
        return []

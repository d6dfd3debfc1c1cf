"""The codec, the inspector and every `--help` need nothing that Windows lacks.

This is no run on Windows. It hides those modules and attributes from ts_wire's own code, in a new
process. The standard library and the dependencies keep them, since they choose by platform.
"""

import json
import subprocess
import sys

import pytest

from tests.support import CAPTURES, ROOT
from ts_wire.cli.main import COMMANDS

MODULES = "_posixshmem _posixsubprocess fcntl grp posix pty pwd readline resource termios tty"
ATTRIBUTES = {
    "os": "O_CLOEXEC O_DIRECTORY O_NOFOLLOW O_NONBLOCK WEXITSTATUS WIFEXITED WIFSIGNALED "
    "WIFSTOPPED WNOHANG WSTOPSIG chown eventfd fchmod fchown fdatasync fork get_blocking "
    "getegid geteuid getgid getloadavg getpgid getuid killpg memfd_create mkfifo nice openpty "
    "pidfd_open pipe2 posix_fadvise pread pwrite readv register_at_fork sched_getaffinity "
    "sendfile set_blocking setsid statvfs sysconf uname wait wait4 waitid writev",
    "signal": "ITIMER_REAL SIGALRM SIGCHLD SIGCONT SIGHUP SIGKILL SIGPIPE SIGQUIT SIGSTOP SIGTRAP "
    "SIGTSTP SIGTTIN SIGTTOU SIGUSR1 SIGUSR2 SIGWINCH SIG_BLOCK alarm pause pthread_kill "
    "pthread_sigmask setitimer sigwait",
    "select": "PIPE_BUF POLLERR POLLHUP POLLIN POLLOUT epoll kqueue poll",
    "socket": "AF_NETLINK AF_UNIX MSG_DONTWAIT SOCK_CLOEXEC SO_PEERCRED SO_REUSEPORT",
    "mmap": "MAP_PRIVATE MAP_SHARED PROT_READ PROT_WRITE",
    "time": "CLOCK_MONOTONIC clock_gettime tzset",
}
HIDING = f"""
import builtins, sys, types
plain_import = builtins.__import__

def hiding_import(name, globals=None, locals=None, fromlist=(), level=0):
    module = plain_import(name, globals, locals, fromlist, level)
    if not (globals or {{}}).get("__name__", "").startswith("ts_wire"):
        return module
    if name in {MODULES.split()}:
        raise ModuleNotFoundError(f"No module named {{name!r}}", name=name)
    if hidden := {ATTRIBUTES}.get(module.__name__):
        kept = {{key: value for key, value in vars(module).items() if key not in hidden.split()}}
        module = types.ModuleType("on Windows, " + module.__name__)
        vars(module).update(kept, __name__=module.__name__)
    return module

builtins.__import__ = hiding_import
"""
USES = """
import json, ts_wire
from ts_wire.cli.main import main

item = ts_wire.MultimodalDataItem(modality=1, feature=ts_wire.TensorHandle("int8", [1], b"a"))
assert type(item).decode_frames(item.encode_frames()) == item
for expected, *words in json.loads(sys.argv[1]):
    try:
        status = main(words)
    except SystemExit as exit:
        status = exit.code
    assert status == expected, words
"""


def run_hidden(program, *words):
    command = [sys.executable, "-c", HIDING + program, *words]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)


def test_the_codec_the_inspector_and_every_help(tmp_path):
    capture, recording = CAPTURES / "stuck_weight_update.pcap", tmp_path / "safe.tswire"
    commands = [
        *((0, name, "--help") for name in COMMANDS),
        (0, "--help"),
        (0, "redact", capture, recording),
        (1, "inspect", capture),
        (1, "inspect", "--json", recording),
        (1, "inspect", "--requests", "--html", tmp_path / "page.html", recording),
        (0, "encode", '{"_tag": "FlushCacheReqInput"}'),
        (0, "diff", *['{"_tag": "FlushCacheReqInput"}'] * 2),
        (0, "schema", "check", "release-0.1.1"),
        (0, "sample", "--count", "1"),
    ]
    done = run_hidden(USES, json.dumps(commands, default=str))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("use", ["import resource", "import os; os.fork"])
def test_such_a_need_would_be_seen(use):
    done = run_hidden(f"exec({use!r}, {{'__name__': 'ts_wire.anything'}})")
    assert "No module named" in done.stderr or "on Windows, os" in done.stderr

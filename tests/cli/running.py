"""Runs a command in this process, with bytes on its standard input."""

import contextlib
import io
import json
from typing import NamedTuple
from unittest import mock

from ts_wire.cli.main import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def objects(self):
        return [json.loads(line) for line in self.out.splitlines()]


def run(*words, stdin=b""):
    given = io.TextIOWrapper(io.BytesIO(stdin if isinstance(stdin, bytes) else stdin.encode()))
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch("sys.stdin", given),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        status = main([str(word) for word in words])
    return Result(status, out.getvalue(), err.getvalue())

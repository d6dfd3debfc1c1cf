"""What a type checker makes of the client and the job builder."""

import re
import subprocess
import sys

from tests.support import ROOT

PROGRAM = """
from typing_extensions import assert_type
import ts_wire as w
from ts_wire import transport as t

async def use(client: t.Client, builder: t.InferenceJobBuilder) -> None:
    paused = client.submit(w.IsSchedulerPausedReqInput())
    assert_type(paused.wait().replies[0].is_paused, bool)
    assert_type((await client.call("flush_cache")).replies[0], w.ControlReplySlim)
    job = builder.with_devices([0]).with_state(w.SamplingParams()).with_devices(1).build()
    async for row in client.submit(job):
        assert_type(row, w.OutputRow)
    assert_type(await client.submit(job), w.OutputRow)
    for step in client.steps([client.submit(job)]):
        assert_type(step, list[w.OutputRow])
    builder.build()  # rejected
    builder.with_devices([0]).build()  # rejected
    client.submit(builder)  # rejected
    client.submit(w.FlushCacheReqInput()).wait().replies[0].is_paused  # rejected
"""


def test_mypy_rejects_exactly_the_marked_lines():
    command = [sys.executable, "-m", "mypy", "--config-file=", "--follow-imports=silent"]
    result = subprocess.run([*command, "-c", PROGRAM], cwd=ROOT, capture_output=True, text=True)
    rejected = {int(line) for line in re.findall(r"<string>:(\d+): error", result.stdout)}
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert rejected == {number for number, line in lines if "# rejected" in line}, result.stdout

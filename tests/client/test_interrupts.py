"""An exception at each of a caller's bytecodes in turn harms nothing but its own operation."""

import asyncio
import contextlib
import itertools
import sys
import threading

import pytest

import ts_wire as w
from tests.transport.support import PATIENCE, Ranks, batch, eventually, job, tokens
from ts_wire import transport as t
from ts_wire.protocol.rows import slim_batch

# What runs before anything is shared with the I/O thread is long, and cannot do harm.
UNSHARED = ("ts_wire/codec/", "ts_wire/rules/", "ts_wire/messages/")
UNSHARED += ("/jobs.py", "/methods.py", "/submissions.py")


class Interrupt(BaseException):
    pass


class Tripwire:
    """Within `with`, raises at this thread's nth bytecode. It swallows that exception."""

    def __init__(self, position):
        self.left, self.has_fired = position, False

    def __enter__(self):
        self.former = sys.gettrace()
        # Python 3.12 traces bytecodes only if some frame asked for that before `settrace`.
        sys._getframe().f_trace_opcodes = True
        sys.settrace(self._on_call)

    def __exit__(self, kind, *_):
        sys.settrace(self.former)
        return kind is Interrupt

    def _on_call(self, frame, event, argument):
        if any(part in frame.f_code.co_filename for part in (*UNSHARED, __file__)):
            return None
        # Python itself swallows what a finaliser raises, and cutting rows apart changes nothing.
        if any(each.f_code.co_name in ("__del__", "_cut_apart") for each in callers(frame)):
            return None
        # From Python 3.13 on, the flag counts only on a frame that is traced already.
        frame.f_trace, frame.f_trace_opcodes = self._on_step, True
        return self._on_step

    def _on_step(self, frame, event, argument):
        if event == "opcode":
            self.left -= 1
            if self.left < 0:
                self.has_fired = True
                raise Interrupt
        return self._on_step


def callers(frame):
    while frame is not None:
        yield frame
        frame = frame.f_back


def every_position():
    for position in itertools.count():
        tripwire = Tripwire(position)
        yield tripwire
        if not tripwire.has_fired:
            assert position > 10, "nothing was traced"
            return


class Echo:
    """Answers calls, and gives the stream `bystander` one token for each message of any kind."""

    def __init__(self, client):
        self.ranks = Ranks(client.addresses, 1)
        self.running, self.sent, self.fault = set(), 0, None
        self.thread = threading.Thread(target=self._serve)
        self.thread.start()

    def _serve(self):
        try:
            while (request := self.ranks.take()) != w.IsSleepingReqInput():
                self._answer(request)
            self.ranks.say(batch(self.ranks, "bystander", [], "stop", self.sent))
            self.ranks.say(w.IsSleepingReqOutput(is_sleeping=False))
        except Exception as error:
            self.fault = error

    def _answer(self, request):
        match request:
            case w.TokenizedGenerateReqInput(rid=rid):
                self.running.add(rid)
            case w.Abort(rids=[rid]) | w.AbortReq(rid=rid):
                self.running.discard(rid)
            case w.ControlCall(call_id=number, method=method):
                self.ranks.say(w.ControlReplySlim(call_id=number, success=True, message=method))
            case _:
                self.ranks.say(request.reply_type()(success=True, message=request.group_name))
        self.sent += 1
        self.ranks.say(batch(self.ranks, "bystander", [self.sent], count=self.sent))


@contextlib.contextmanager
def watched(client):
    bystander, echo = client.submit(job(rid="bystander")), Echo(client)
    with contextlib.closing(echo.ranks):
        eventually(lambda: echo.running)
        try:
            yield
            eventually(lambda: echo.running == {"bystander"} or echo.fault)
        finally:
            last = client.submit(w.IsSleepingReqInput())
            echo.thread.join()
        eventually(last.done)
    assert echo.fault is None
    assert [token for row in bystander for token in row.output_ids] == [*range(1, echo.sent + 1)]
    assert all("late" in str(problem) for problem in client.problems)


def labelled(label):
    return w.DestroyWeightsUpdateGroupReqInput(group_name=label)


def submitting_a_job(client, tripwire):
    request = job(rid="again and again")
    with tripwire:
        client.submit(request).cancel()


def waiting_for_a_call(client, tripwire):
    with tripwire:
        assert client.submit(labelled("interrupted")).wait().message == "interrupted"
    assert client.submit(labelled("next"), timeout=PATIENCE).wait().message == "next"


def calling_by_name(client, tripwire):
    with tripwire:
        client.call("interrupted").cancel()


def aborting(client, tripwire):
    with client.submit(job(rid="r")), tripwire:
        client.abort("r")


@pytest.mark.parametrize(
    ("link", "operation"),
    [
        ("internal", submitting_a_job),
        ("gateway", submitting_a_job),
        ("gateway", waiting_for_a_call),
        ("gateway", calling_by_name),
        ("internal", aborting),
    ],
)
def test_a_blocking_client_stays_whole(link, operation):
    with getattr(t.Client, link)() as client, watched(client):
        for tripwire in every_position():
            operation(client, tripwire)


@pytest.mark.parametrize("operation", [submitting_a_job, calling_by_name])
def test_an_asyncio_client_stays_whole(operation):
    async def main():
        async with t.AsyncClient.gateway() as client:
            with watched(client):
                for tripwire in every_position():
                    operation(client, tripwire)

    asyncio.run(main())


def test_a_reader_that_carries_on_has_lost_no_row(client, ranks):
    stream = client.submit(job(rid="r", devices=[0]))
    ranks.take()
    got = []
    for number, tripwire in enumerate(every_position(), 1):
        ranks.say(batch(ranks, "r", [number], count=number))
        ranks.sync(client)
        with tripwire:
            got += next(stream).output_ids
    ranks.say(batch(ranks, "r", [], "stop", number))
    assert got + [token for row in stream for token in row.output_ids] == [*range(1, number + 1)]


@pytest.mark.parametrize("link", ["gateway"])
@pytest.mark.parametrize("way", ["rows", "whole", "steps"])
def test_reading_an_ended_stream_can_be_repeated_after_an_interrupt(client, ranks, way):
    ended = []
    for tripwire in every_position():
        if not ended:
            ended = [client.submit(job(devices=[0])) for _ in range(100)]
            rids = [ranks.take().rid for _ in ended]
            for n in 1, 2:
                rows = [w.OutputRow(rid, [n], "stop" * (n - 1), 2, n, 0, [], []) for rid in rids]
                ranks.say(slim_batch(rows))
            ranks.sync(client)
        stream, got = ended.pop(), []
        if way == "steps":
            steps = client.steps()
            with tripwire:
                steps.add(stream)
            steps.add(stream)
            got = [row for step in steps for row in step]
        elif way == "rows":
            with tripwire:
                got.extend(stream)
            got.extend(stream)
        else:
            with tripwire:
                stream.wait()
            got = [stream.wait()]
        assert tokens(got) == [1, 2]


def test_an_interrupted_close_can_be_repeated():
    for tripwire in every_position():
        client = t.Client.internal()
        handle = client.submit(w.FlushCacheReqInput())
        with tripwire:
            client.close()
        client.close()
        with pytest.raises(t.ClosedError):
            handle.wait()

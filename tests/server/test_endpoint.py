"""The endpoint, against a frontend of bare sockets."""

import contextlib
from dataclasses import dataclass, fields

import msgpack
import pytest
import zmq

import ts_wire as w
from tests.transport.support import PATIENCE, REGISTRATION, Bare, eventually, job, load, loaded
from ts_wire import transport as t
from ts_wire.schema import compare_registration


class Frontend(Bare):
    def __init__(self, link, **options):
        super().__init__()
        self.is_gateway = link == "gateway"
        self.input, input = self.bound(zmq.ROUTER if self.is_gateway else zmq.PUSH)
        self.output, output = self.bound(zmq.PULL)
        if not self.is_gateway:
            self.endpoint = t.EngineEndpoint.internal(input=input, output=output, **options)
            return
        door, address = self.bound(zmq.ROUTER)
        self.endpoint = t.EngineEndpoint.gateway(address, REGISTRATION, index=258, **options)
        identity, hello = door.recv_multipart()
        assert (identity, msgpack.unpackb(hello)["status"]) == (b"\x02\x01", "HELLO")
        nowhere = {"addresses": {"inputs": ["nowhere"], "outputs": [output]}}
        for answer in "?", nowhere, {"addresses": {"inputs": [input], "outputs": [output]}}:
            door.send_multipart([identity, msgpack.packb(answer)])
        self.endpoint.wait_ready(PATIENCE)
        assert len(self.endpoint.problems) == 2
        assert msgpack.unpackb(door.recv_multipart()[1])["status"] == "READY"
        self.registration = w.EngineCoreReadyResponse.decode(self.input.recv_multipart()[1])

    def bound(self, kind):
        socket = self.socket(kind)
        socket.bind("tcp://127.0.0.1:*")
        return socket, socket.last_endpoint.decode()

    def send(self, payload, type_byte=b"\x02"):
        if not isinstance(payload, bytes):
            payload = payload.encode() if isinstance(payload, w.Wire) else msgpack.packb(payload)
        self.input.send_multipart([b"\x02\x01", type_byte, payload][0 if self.is_gateway else 2 :])

    def read(self):
        return msgpack.unpackb(self.output.recv())

    def close(self):
        self.endpoint.close()
        super().close()


@pytest.fixture
def frontend(link):
    with contextlib.closing(Frontend(link)) as frontend:
        yield frontend


gateway_only = pytest.mark.parametrize("link", ["gateway"])


@gateway_only
def test_it_declares_itself_and_says_when_it_exits(frontend):
    registration = frontend.registration
    assert registration.capabilities.request_types == ["add", "abort", "control"]
    assert len(registration.capabilities.output_columns) == len(fields(w.BatchTokenIDOutSlim)) - 1
    assert "ControlReplySlim" in registration.positional_layouts
    assert compare_registration(registration) == []
    frontend.endpoint.close()
    assert frontend.output.recv() == b"ENGINE_CORE_DEAD"
    with pytest.raises(t.ClosedError):
        frontend.endpoint.receive(0)


@gateway_only
def test_one_handler_serves_calls_and_tagged_requests(frontend):
    handlers = {
        w.UpdateWeightFromDiskReqInput: lambda request: loaded(request.weight_version),
        w.IsSleepingReqInput: lambda request: w.IsSleepingReqOutput(is_sleeping=True),
    }
    exchanges = [
        (load("1"), [loaded("").tag(), None, None, True, "1", 0]),
        (
            [7, "update_weights_from_disk", [{"model_path": "/m", "weight_version": "2"}]],
            ["ControlReplySlim", 7, True, "2", 258],
        ),
        ([8, "is_sleeping", []], ["ControlReplySlim", 8, True, '{"is_sleeping": true}', 258]),
    ]
    for request, answer in exchanges:
        frontend.send(request)
        assert frontend.endpoint.dispatch(handlers, PATIENCE)
        assert frontend.read()[: len(answer)] == answer
    assert not frontend.endpoint.dispatch(handlers, 0)


@pytest.mark.parametrize(
    ("handler", "reason"),
    [(None, "does not handle"), (lambda _: 1 / 0, "ZeroDivisionError"), (lambda _: 5, "not int")],
)
def test_a_failing_handler_is_a_refusal(frontend, handler, reason):
    frontend.send(load("1"))
    frontend.endpoint.dispatch({w.UpdateWeightFromDiskReqInput: handler}, PATIENCE)
    *_, success, message, _ = frontend.read()
    assert not success and reason in message


def test_an_answer_may_wait_but_comes_once(frontend):
    frontend.send(load("1"))
    operation = frontend.endpoint.receive(PATIENCE)
    assert (operation.request, operation.method) == (load("1"), None)
    with pytest.raises(w.EncodeError):
        operation.reply(loaded(5))
    operation.reply(loaded("late"))
    assert frontend.read()[4] == "late"
    with pytest.raises(t.MisuseError, match="answered already"):
        operation.refuse("again")


def test_bad_requests_are_answered_wherever_possible(frontend):
    hopeless = [b"", b"\xc1", b"\x91" * 100_000, [], [None], ["Nonsense"], w.HealthCheckOutput()]
    answerable = [
        (["PauseSchedulerReqInput", None, None, "nap"], "PauseSchedulerReqOutput"),
        (load("1").encode()[:-4], "UpdateWeightFromDiskReqOutput"),
        (["SetInternalStateReq"], "SetInternalStateReqOutput"),
        (["ReloadForwardReqInput", None, None], "ReloadForwardReqOutput"),
        (w.RpcReqInput(method="x"), "RpcReqOutput"),
    ]
    if frontend.is_gateway:
        frontend.send(load("1"), type_byte=b"\x09")
        calls = [[1, "no_such_thing", []], [2, 5], [3, "pause_generation", [{"mode": 1}]]]
        answerable += [(call, "ControlReplySlim") for call in calls]
    for payload in *hopeless, *(payload for payload, _ in answerable):
        frontend.send(payload)
    frontend.send(["TokenizedGenerateReqInput", "r", None, None, "ids"], type_byte=b"\x00")
    frontend.send(["IsSleepingReqInput", 1.5])
    assert frontend.endpoint.receive(PATIENCE).request == w.IsSleepingReqInput()
    for _, tag in answerable:
        answer = frontend.read()
        assert (
            answer[0] == tag and answer[2 if frontend.is_gateway and tag[0] == "C" else 3] is False
        )
    assert "'abort'" in str(batch := frontend.read()) and batch[1] == ["r"]


def test_generation_and_aborts_look_alike_on_both_links(frontend):
    request, endpoint = job(rid="r").request, frontend.endpoint
    frontend.send(request, type_byte=b"\x00")
    frontend.send(["r"] if frontend.is_gateway else w.AbortReq(rid="r"), type_byte=b"\x01")
    assert [endpoint.receive(PATIENCE) for _ in range(2)] == [request, w.Abort(["r"])]
    endpoint.send_rows([w.OutputRow("r", [9], "stop", 2, 1, 0, [], [])])
    batch = w.Message.decode(frontend.output.recv())
    assert batch.output_ids == [[9]]
    assert batch.finished_reasons == ["stop" if frontend.is_gateway else {"type": "stop"}]
    if frontend.is_gateway:
        assert batch.engine_index == 258
        batch.cached_tokens = []
        with pytest.raises(w.WireError, match="ragged"):
            endpoint.send(batch)
    frontend.input.close()
    assert eventually(lambda: endpoint.receive(0.1)) == t.FrontendLost()


def test_what_the_gateway_would_refuse_in_silence_is_an_error():
    with pytest.raises(t.MisuseError, match="dtypes"):
        t.EngineEndpoint.gateway("ipc://x", w.EngineCoreReadyResponse(dtype="float8_e4m3fn"))


def test_waiting_for_a_frontend_times_out(short_directory):
    with (
        t.EngineEndpoint.gateway(f"ipc://{short_directory}/x", REGISTRATION) as endpoint,
        pytest.raises(t.CallTimeoutError, match="no frontend answered"),
    ):
        endpoint.wait_ready(0.01)


@dataclass(slots=True, kw_only=True)
class Counted(w.ControlOutput):
    success: bool
    counts: dict[str, int]
    where: w.SessionParams
    message: str


@dataclass(slots=True, kw_only=True)
class Count(w.ControlRequest[Counted]):
    pass


def test_any_reply_that_can_fail_is_refused(frontend):
    frontend.send(Count())
    frontend.send(w.IsSleepingReqInput())
    for _ in range(2):
        frontend.endpoint.receive(PATIENCE).refuse("busy")
    assert Counted.decode(frontend.output.recv()).outcome() == (False, "busy")
    assert "no way to say no" in str(frontend.endpoint.problems[-1])


def test_a_missing_seed_is_filled_in(frontend):
    params = w.SamplingParams(is_normalized=True, logprobs=0)
    frontend.send(w.TokenizedGenerateReqInput(rid="abc", sampling_params=params), b"\x00")
    request = frontend.endpoint.receive(PATIENCE)
    assert (request.sampling_params.seed, request.return_logprob) == (0x352441C2, True)


def test_a_request_past_the_limits_is_aborted(link):
    with contextlib.closing(Frontend(link, limits=w.Limits(max_values=500))) as frontend:
        for size in 1000, 3:
            frontend.send(job(range(size), rid=str(size)).request, b"\x00")
        assert frontend.endpoint.receive(PATIENCE).rid == "3"
        assert frontend.read()[1] == ["1000"]
        assert isinstance(frontend.endpoint.problems[-1], w.LimitError)


@gateway_only
def test_rows_carry_the_load(frontend):
    frontend.endpoint.send_rows([w.OutputRow("r", [9], "", 2, 1, 0, [], [])], num_waiting=4)
    assert w.decode_output([frontend.output.recv()]).num_waiting == 4

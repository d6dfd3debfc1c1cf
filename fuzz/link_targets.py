"""The target for socket framing. An input is frames with SEPARATOR between them."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import ts_wire
from fuzz.codec_targets import SEPARATOR, seed_messages
from fuzz.differential import exact_buffer
from ts_wire.client.session import submissions
from ts_wire.client.session.gateway import GatewaySession
from ts_wire.client.session.internal import InternalSession
from ts_wire.codec.limits import DEFAULT_LIMITS
from ts_wire.protocol.multipart import Frames
from ts_wire.server.responder import Intake, Responder
from ts_wire.transport import InferenceJobBuilder

_JOB = InferenceJobBuilder([1]).with_state(ts_wire.SamplingParams(), rid="r").build()
_REGISTRATION = ts_wire.EngineCoreReadyResponse(
    capabilities=ts_wire.WireCapabilities(
        wire_revision=1, request_types=["add", "abort", "control"]
    )
)


class Port:
    """A session's port that takes everything, and sends nothing."""

    where = "nowhere"

    def has_room(self, engine: int, frames: Frames) -> bool:
        return True

    def send(self, engine: int, frames: Frames) -> None:
        pass

    def obstacles(self) -> list[str]:
        return []

    def report(self, problem: ts_wire.WireError) -> None:
        assert isinstance(problem, ts_wire.WireError)
        assert str(problem).isprintable()


def connected_session(
    port: Port, is_gateway: bool, limits: ts_wire.Limits = DEFAULT_LIMITS
) -> GatewaySession | InternalSession:
    """Return a session whose one engine has come."""
    if is_gateway:
        gateway = GatewaySession(port, 1, 100, limits)
        gateway.on_registration(0, _REGISTRATION, 0)
        return gateway
    internal = InternalSession(port, 1, 100, limits)
    internal.on_connect("input")
    internal.on_connect("output")
    return internal


def framing(data: bytes) -> None:
    frames = data.split(SEPARATOR)
    _round_trip(frames)
    _as_a_request(frames)
    _as_an_output(frames)


def _round_trip(frames: list[bytes]) -> None:
    links: list[Any] = [
        (ts_wire.decode_request, ts_wire.encode_request),
        (ts_wire.decode_output, ts_wire.encode_output),
    ]
    for decode, encode in links:
        try:
            message = decode([exact_buffer(frame) for frame in frames])
        except ts_wire.DecodeError:
            continue
        written = encode(message)
        assert encode(decode(written)) == written


def _as_a_request(frames: list[bytes]) -> None:
    """An endpoint raises nothing, on either link."""
    for index in 0, None:
        Responder(Intake(index, 1, ts_wire.Limits()), lambda _: None, Port().report).read(frames)


def _as_an_output(frames: list[bytes]) -> None:
    """Nor does a client that is waiting for a call and a stream, and neither outlives its time."""
    for is_gateway in True, False:
        session = connected_session(Port(), is_gateway)
        waiting: list[Any] = [
            submissions.tagged_call(session, ts_wire.FlushCacheReqInput(), 1),
            submissions.stream(session, _JOB, 1),
        ]
        if is_gateway:
            waiting.append(submissions.named_call(session, "flush_cache", [], 1, None))
        for item in waiting:
            session.submit(item, 0)
        assert all(item.sent_to for item in waiting)
        session.on_output(frames, 0)
        session.advance(2)
        assert all(item.is_done for item in waiting)


def framing_seeds() -> Iterator[bytes]:
    messages: list[Any] = [ts_wire.Abort(rids=["r"]), ts_wire.EngineDead()]
    messages.append(ts_wire.ControlReplySlim(call_id=1, success=True))
    messages += [message for message, _ in seed_messages()]
    encoders: list[Any] = [ts_wire.encode_request, ts_wire.encode_output]
    for message in messages:
        if getattr(message, "rids", None):
            message.rids[0] = "r"
        if isinstance(message, ts_wire.Message):
            yield SEPARATOR.join(message.encode_frames())
    for message, encode in itertools.product(messages, encoders):
        with contextlib.suppress(ts_wire.EncodeError):
            yield SEPARATOR.join(encode(message))

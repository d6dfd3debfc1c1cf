"""A whole engine but for the model."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Any, TypeVar, final

from ts_wire.frames import Abort
from ts_wire.messages.control_families import ControlOutput, ControlRequest
from ts_wire.messages.generate import TokenizedGenerateReqInput
from ts_wire.messages.handshake import EngineCoreReadyResponse
from ts_wire.protocol.arguments import integer
from ts_wire.protocol.errors import ClosedError, MisuseError
from ts_wire.rules.requests import LARGEST_VOCABULARY
from ts_wire.rules.states import REVISION_1, Revision
from ts_wire.server.endpoint import EngineEndpoint
from ts_wire.server.generation import Generation, Model
from ts_wire.server.responder import FrontendLost, Incoming, Operation
from ts_wire.server.scheduler import OWN_OPERATIONS, PAGE_TOKENS, Scheduler, total_pages

Request = TypeVar("Request", bound=ControlRequest[Any])

# A flood of requests must not starve those that run.
REQUESTS_BETWEEN_STEPS = 256


@final
class EngineServer:
    """Serves a model by the rules of revision 1: it checks, holds, pauses, stops and counts.

    Args:
        step: Gets the running requests, and calls `add` on each that has a new token. If it raises,
            each request is tried again alone, and fails if that raises too.
        eos_token_ids: They end a request unless it has `ignore_eos`.
        max_running: The most requests in one step. Others wait their turn.
        decode: Turns token ids into text. Without it, jobs with stop strings are refused.
    """

    def __init__(
        self,
        step: Callable[[Sequence[Generation]], object],
        *,
        vocab_size: int,
        max_model_len: int,
        eos_token_ids: Iterable[int] = (),
        max_running: int = 256,
        decode: Callable[[list[int]], str] | None = None,
    ) -> None:
        vocab_size = integer("vocab_size", vocab_size, 1, LARGEST_VOCABULARY)
        self._model = Model(
            step=step,
            vocab_size=vocab_size,
            input_vocab_size=vocab_size,
            max_model_len=integer("max_model_len", max_model_len, 3, 1 << 31),
            max_running=integer("max_running", max_running, 1, 1 << 20),
            eos_token_ids=frozenset(eos_token_ids),
            decode=decode,
        )

    @property
    def registration(self) -> EngineCoreReadyResponse:
        """What to give `EngineEndpoint.gateway`."""
        return EngineCoreReadyResponse(
            max_model_len=self._model.max_model_len,
            num_gpu_blocks=total_pages(self._model),
            prefix_granularity=PAGE_TOKENS,
            vllm_version="ts-wire",
            max_num_seqs=self._model.max_running,
        )

    def on(
        self, operation: type[Request], handler: Callable[[Request], ControlOutput | str | None]
    ) -> None:
        """Support an operation. Those without a handler are refused.

        The handler runs between steps, and only when the rules allow the operation. It returns
        nothing, a message, or a whole reply. If it raises, the call fails.

        Raises:
            MisuseError: It is no control request, or one that the server answers by itself.
        """
        if not (isinstance(operation, type) and issubclass(operation, ControlRequest)):
            raise MisuseError(f"expected a class of control request, not {operation!r}")
        if operation in OWN_OPERATIONS:
            raise MisuseError(f"the server answers {operation.tag()} by itself")
        self._model.handlers[operation] = handler

    def serve(self, endpoint: EngineEndpoint) -> None:
        """Run in this thread until another closes the endpoint, or an interrupt does."""
        with endpoint, contextlib.suppress(ClosedError):
            if endpoint._responder.ranks != 1:
                raise MisuseError("a server is one rank, so its endpoint must have ranks=1")
            scheduler = scheduler_on(endpoint, self._model, REVISION_1)
            while True:
                _serve_one_step(endpoint, scheduler)


def _serve_one_step(endpoint: EngineEndpoint, scheduler: Scheduler) -> None:
    deadline = 0.0 if scheduler.has_work else scheduler.deadline
    timeout = None if deadline is None else max(deadline - monotonic(), 0)
    for _ in range(REQUESTS_BETWEEN_STEPS):
        if (incoming := endpoint.receive(timeout)) is None:
            break
        hand_over(scheduler, incoming)
        timeout = 0
    scheduler.step(monotonic())


def hand_over(scheduler: Scheduler, incoming: Incoming) -> None:
    match incoming:
        case TokenizedGenerateReqInput():
            scheduler.add(incoming, monotonic())
        case Abort(rids):
            scheduler.abort(rids, monotonic())
        case Operation():
            scheduler.operate(incoming, monotonic())
        case FrontendLost():
            scheduler.drop_all(monotonic())


def scheduler_on(endpoint: EngineEndpoint, model: Model, revision: Revision) -> Scheduler:
    """Return a scheduler that sends through the endpoint."""
    # A dropped row would be a hole in a stream, and a dropped reply a call that never ends.
    endpoint._attachment.is_patient = True
    is_gateway = endpoint._responder.index is not None
    return Scheduler(model, revision, is_gateway, endpoint.send_rows, endpoint._problems.report)

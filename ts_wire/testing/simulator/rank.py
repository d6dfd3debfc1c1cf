"""One simulated rank: the server's scheduler, with a model that only computes checksums."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ts_wire.messages.control import GetInternalStateReq, GetInternalStateReqOutput
from ts_wire.messages.control_families import ControlRequest
from ts_wire.rules import states
from ts_wire.rules.requests import LARGEST_VOCABULARY
from ts_wire.server.endpoint import EngineEndpoint
from ts_wire.server.engine_server import scheduler_on
from ts_wire.server.generation import Generation, Model
from ts_wire.server.scheduler import OWN_OPERATIONS

MOST_RUNNING = 1 << 16
# Tokenizers keep their lowest ids for special tokens, which would end or vanish from a text.
_SPECIAL_TOKENS = 4


@dataclass(frozen=True, slots=True)
class RankSettings:
    revision: states.Revision
    vocab_size: int
    max_model_len: int
    step_seconds: float


class Rank:
    def __init__(self, index: int, settings: RankSettings, endpoint: EngineEndpoint) -> None:
        self.index, self._vocab_size = index, settings.vocab_size
        operations = {each.cls for each in ControlRequest.__wire__.variants.values()}
        supported = set(filter(settings.revision.supports, operations)) - set(OWN_OPERATIONS)
        handlers: dict[type, Callable[[Any], object]] = dict.fromkeys(supported, _succeed)
        handlers[GetInternalStateReq] = lambda _: GetInternalStateReqOutput(
            internal_state=self.state()
        )
        model = Model(
            step=self._step,
            vocab_size=settings.vocab_size,
            # The small vocabulary is for what it generates. Tests send any prompt.
            input_vocab_size=LARGEST_VOCABULARY,
            max_model_len=settings.max_model_len,
            max_running=MOST_RUNNING,
            decode=lambda _: "",
            handlers=handlers,
        )
        self.scheduler = scheduler_on(endpoint, model, settings.revision)

    def state(self) -> dict[str, Any]:
        return {"rank": self.index, **self.scheduler.summary(), "server_args": {}}

    def _step(self, running: Sequence[Generation]) -> None:
        version = self.scheduler.state.weight_version
        lowest = _SPECIAL_TOKENS if self._vocab_size > _SPECIAL_TOKENS else 0
        for each in running:
            if each.state is None:
                each.state = zlib.crc32(str(each.tokens[: each.prompt_tokens]).encode())
            position = len(each.tokens) - each.prompt_tokens + 1
            noise = zlib.crc32(f"{position} {version}".encode(), each.state)
            token = lowest + noise % (self._vocab_size - lowest)
            each.add(token, -(token + 1) / self._vocab_size)


def _succeed(request: object) -> str | None:
    if not isinstance(request, states.WeightLoad):
        return None
    version = states.version_of(request)
    return "loaded" if version is None else f"loaded version {version}"

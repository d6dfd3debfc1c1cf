"""One simulated rank: its requests, and the rules for pausing, memory and weights."""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from ts_wire.messages import control
from ts_wire.messages.control_families import ControlOutput, ControlRequest
from ts_wire.messages.generate import TokenizedGenerateReqInput
from ts_wire.messages.outputs import OutputRow
from ts_wire.protocol.serving import aborted_row
from ts_wire.rules import requests as sampling

Answer: TypeAlias = Callable[[ControlOutput], None]
WeightLoad: TypeAlias = (
    control.UpdateWeightFromDiskReqInput
    | control.UpdateWeightsFromDistributedReqInput
    | control.UpdateWeightsFromTensorReqInput
    | control.UpdateWeightsFromMooncakeReqInput
)

_REGIONS = frozenset({"weights", "kv_cache"})
# Tokenizers keep their lowest ids for special tokens, which would end or vanish from a text.
_SPECIAL_TOKENS = 4
_DRAINING = "another pause or release is still draining"


@dataclass(frozen=True, slots=True)
class Model:
    vocab_size: int
    max_model_len: int
    step_seconds: float
    is_on_gateway_link: bool


@dataclass(slots=True)
class _Generation:
    request: TokenizedGenerateReqInput
    prompt_tokens: int
    prompt_hash: int
    budget: int
    produced: int = 0


@dataclass(slots=True)
class _Drain:
    """A pause, or a release of `regions`, that is answered once nothing runs."""

    request: ControlRequest[Any]
    answer: Answer
    regions: frozenset[str] | None = None


class Scheduler:
    def __init__(self, rank: int, model: Model, emit: Callable[[list[OutputRow]], None]) -> None:
        self.rank = rank
        self._model, self._emit = model, emit
        self._running: dict[str, _Generation] = {}
        self._held: dict[str, _Generation] = {}
        self._is_paused = self._is_frozen = self._is_profiling = False
        self._drain: _Drain | None = None
        self._released: frozenset[str] = frozenset()
        self._weight_version: str | None = None
        self._groups: set[str] = set()
        self._server_args: dict[str, Any] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._running) and not self._is_frozen

    def state(self) -> dict[str, Any]:
        return {
            "rank": self.rank,
            "running": list(self._running),
            "held": list(self._held),
            "is_paused": self._is_paused,
            "is_profiling": self._is_profiling,
            "released": sorted(self._released),
            "weight_version": self._weight_version,
            "groups": sorted(self._groups),
            "server_args": dict(self._server_args),
        }

    def add(self, request: TokenizedGenerateReqInput) -> None:
        rid, prompt = str(request.rid), request.input_ids or []
        objection = self._objection_to(request, rid, len(prompt))
        if objection is not None:
            self._emit([aborted_row(rid, objection)])
            return
        room, wanted = (
            self._model.max_model_len - len(prompt),
            request.sampling_params.max_new_tokens,
        )
        budget = room if wanted is None else min(room, wanted)
        generation = _Generation(request, len(prompt), zlib.crc32(str(prompt).encode()), budget)
        (self._held if self._is_paused else self._running)[rid] = generation

    def abort(self, rids: Iterable[str] | None) -> None:
        """Drop these requests, or all of them, without a word."""
        for rid in [*self._running, *self._held] if rids is None else rids:
            self._running.pop(rid, None)
            self._held.pop(rid, None)
        self._finish_drain()

    def step(self) -> None:
        """Give every running request one token."""
        if self.has_work:
            rows = [self._next_row(rid, each) for rid, each in self._running.items()]
            for row in rows:
                if row.finished_reason:
                    del self._running[row.rid]
            self._emit(rows)
            self._finish_drain()

    def operate(self, request: ControlRequest[Any], answer: Answer) -> str | None:
        """Carry the request out and answer it, now or once drained; or return why not."""
        match request:
            case control.PauseSchedulerReqInput():
                return self._pause(request, answer)
            case control.ReleaseMemoryOccupationReqInput():
                return self._release(request, answer)
            case control.ResumeSchedulerReqInput() if self._released:
                return "memory is released: resume that first"
            case control.ResumeSchedulerReqInput():
                self._resume()
            case control.ResumeMemoryOccupationReqInput(tags=tags):
                regions = self._released if tags is None else frozenset(tags)
                if regions - self._released:
                    return f"not released: {sorted(regions - self._released)}"
                self._released -= regions
                if not self._released and self._drain is None:
                    self._resume()
            case control.IsSchedulerPausedReqInput():
                answer(control.IsSchedulerPausedReqOutput(is_paused=self._is_paused))
                return None
            case control.IsSleepingReqInput():
                answer(control.IsSleepingReqOutput(is_sleeping=bool(self._released)))
                return None
            case control.GetInternalStateReq():
                answer(control.GetInternalStateReqOutput(internal_state=self.state()))
                return None
            case control.SetInternalStateReq():
                self._server_args = self._server_args | request.server_args
                answer(
                    control.SetInternalStateReqOutput(updated=True, server_args=self._server_args)
                )
                return None
            case control.ProfileReq():
                self._is_profiling = request.type is control.ProfileReqType.START_PROFILE
            case control.InitWeightsUpdateGroupReqInput():
                self._groups.add(request.group_name)
            case control.DestroyWeightsUpdateGroupReqInput():
                self._groups.discard(request.group_name)
            case _ if isinstance(request, WeightLoad):
                return self._load(request, answer)
            case control.FlushCacheReqInput() | control.RebalanceExpertsReqInput():
                pass
            case _:
                return f"the simulated engine has no {request.tag()}"
        answer(_reply(request, True))
        return None

    def _objection_to(self, request: TokenizedGenerateReqInput, rid: str, size: int) -> str | None:
        params = sampling.normalised(request.sampling_params, rid)
        if not self._model.is_on_gateway_link:
            if not request.sampling_params.is_normalized:
                return "SamplingParams is not normalised, which crashes a real scheduler"
            params.n = 1
        elif params.stop_strs:
            return sampling.STOP_STRINGS_REFUSED
        return (
            request.validation_error
            or (None if size else "input_ids is empty")
            or sampling.objection_to(params)
            or sampling.objection_to_length(size, self._model.max_model_len)
        )

    def _next_row(self, rid: str, generation: _Generation) -> OutputRow:
        request, params = generation.request, generation.request.sampling_params
        tokens, detail = [], None
        if generation.produced < generation.budget:
            generation.produced += 1
            tokens = [self._token(generation)]
            may_stop = generation.produced >= params.min_new_tokens and not params.ignore_eos
            if may_stop and tokens[0] in (params.stop_token_ids or ()):
                detail = {"type": "stop", "matched": tokens[0]}
        if detail is None and generation.produced == generation.budget:
            detail = {"type": "length", "length": generation.budget}
        scored = tokens if request.return_logprob or params.logprobs is not None else []
        return OutputRow(
            rid=rid,
            output_ids=tokens,
            finished_reason="" if detail is None else str(detail["type"]),
            prompt_tokens=generation.prompt_tokens,
            completion_tokens=generation.produced,
            cached_tokens=0,
            output_token_logprobs_val=[-(token + 1) / self._model.vocab_size for token in scored],
            output_token_logprobs_idx=list(scored),
            finish_reason_detail=detail,
        )

    def _token(self, generation: _Generation) -> int:
        lowest = _SPECIAL_TOKENS if self._model.vocab_size > _SPECIAL_TOKENS else 0
        context = f"{generation.produced} {self._weight_version}".encode()
        noise = zlib.crc32(context, generation.prompt_hash)
        return lowest + noise % (self._model.vocab_size - lowest)

    def _pause(self, request: control.PauseSchedulerReqInput, answer: Answer) -> str | None:
        if self._drain is not None:
            return _DRAINING
        if self._released:
            return "memory is released, so the scheduler is frozen already"
        if request.mode == "keep":
            self._is_paused = self._is_frozen = True
            answer(_reply(request, True))
            return None
        if request.mode == "abort":
            rows = [aborted_row(rid, "aborted by a pause") for rid in self._running]
            for row, each in zip(rows, self._running.values(), strict=True):
                row.prompt_tokens, row.completion_tokens = each.prompt_tokens, each.produced
            self._running.clear()
            self._emit(rows)
        self._start_drain(_Drain(request, answer))
        return None

    def _release(
        self, request: control.ReleaseMemoryOccupationReqInput, answer: Answer
    ) -> str | None:
        regions = _REGIONS if request.tags is None else frozenset(request.tags)
        if regions - _REGIONS:
            return f"unknown regions: {sorted(regions - _REGIONS)}; there are {sorted(_REGIONS)}"
        if regions & self._released:
            return f"released already: {sorted(regions & self._released)}"
        if self._drain is not None:
            return _DRAINING
        self._start_drain(_Drain(request, answer, regions))
        return None

    def _start_drain(self, drain: _Drain) -> None:
        self._drain, self._is_paused, self._is_frozen = drain, True, False
        self._finish_drain()

    def _finish_drain(self) -> None:
        if self._drain is not None and not self._running:
            drain, self._drain = self._drain, None
            if drain.regions is not None:
                self._released |= drain.regions
                self._is_frozen = True
            drain.answer(_reply(drain.request, True))

    def _resume(self) -> None:
        drain, self._drain = self._drain, None
        if drain is not None:
            drain.answer(_reply(drain.request, False, "resumed before it had drained"))
        self._is_paused = self._is_frozen = False
        self._running.update(self._held)
        self._held.clear()

    def _load(self, request: WeightLoad, answer: Answer) -> str | None:
        if "weights" in self._released:
            return "the weights are released: resume that memory first"
        if isinstance(request, control.UpdateWeightsFromDistributedReqInput) and not (
            len(request.names) == len(request.dtype_names) == len(request.shapes)
        ):
            return "names, dtype_names and shapes differ in length"
        label = request.weight_version
        if label is not None:
            self._weight_version = label
        answer(_reply(request, True, "loaded" if label is None else f"loaded version {label}"))
        return None


def _reply(request: ControlRequest[Any], success: bool, message: str = "") -> ControlOutput:
    cls = request.reply_type()
    has_message = cls is not control.FlushCacheReqOutput
    reply: ControlOutput = cls(success=success, **({"message": message} if has_message else {}))
    return reply

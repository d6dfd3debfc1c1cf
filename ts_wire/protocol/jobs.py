"""Generation requests that are checked and normalised before they are sent."""

import operator
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, SupportsIndex, final

from ts_wire.codec import backends
from ts_wire.messages.generate import SamplingParams, SessionParams, TokenizedGenerateReqInput
from ts_wire.messages.multimodal import MultimodalInputs
from ts_wire.protocol.errors import InvalidJobError
from ts_wire.rules.requests import (
    normalise,
    objection_to,
    objection_to_prompt,
    wants_logprobs,
)
from ts_wire.text import quoted

# The native core checks ids up to here at a glance. Any others are looked at one by one.
_USUAL_IDS = (1 << 30) - 1


@final
@dataclass(frozen=True, slots=True)
class InferenceJob:
    """What `InferenceJobBuilder` builds. Submitting it gives its token stream.

    Attributes:
        devices: The engines that may run it; the least busy one does. None means all.
    """

    request: TokenizedGenerateReqInput
    devices: tuple[int, ...] | None = None


@final
class InferenceJobBuilder:
    """The first step towards a job. Every step returns a new builder, so one can be reused."""

    def __init__(self, input_ids: Iterable[SupportsIndex]) -> None:
        self._input_ids = _indexes("input_ids", input_ids)
        self._devices: tuple[int, ...] | None = None

    def with_devices(
        self, engines: SupportsIndex | Iterable[SupportsIndex]
    ) -> "InferenceJobBuilder":
        """Name the engines that may run the job, by index."""
        builder = InferenceJobBuilder(self._input_ids)
        builder._devices = _devices(engines)
        return builder

    def with_state(
        self,
        sampling: SamplingParams,
        session: SessionParams | None = None,
        *,
        rid: str | None = None,
        return_logprob: bool = False,
        multimodal_inputs: MultimodalInputs | None = None,
    ) -> "ReadyJobBuilder":
        """Say how to sample. Without a `rid`, every `build()` makes up a new one."""
        request = TokenizedGenerateReqInput(
            rid=rid,
            sampling_params=sampling,
            session_params=session,
            return_logprob=return_logprob,
            multimodal_inputs=multimodal_inputs,
            stream=True,
        )
        return ReadyJobBuilder(_checked_copy(request), self._input_ids, self._devices)

    if not TYPE_CHECKING:
        # Hidden, so that a type checker rejects the call too.

        def build(self):
            raise InvalidJobError("call with_state(SamplingParams(...)) before build()")


@final
class ReadyJobBuilder:
    """A builder that has its state, and so can build."""

    def __init__(
        self,
        state: TokenizedGenerateReqInput,
        input_ids: list[int],
        devices: tuple[int, ...] | None,
    ) -> None:
        self._state, self._input_ids, self._devices = state, input_ids, devices

    def with_devices(self, engines: SupportsIndex | Iterable[SupportsIndex]) -> "ReadyJobBuilder":
        """Name the engines that may run the job, by index."""
        return ReadyJobBuilder(self._state, self._input_ids, _devices(engines))

    def build(self) -> InferenceJob:
        """Return the job, normalised.

        Raises:
            InvalidJobError: An engine would refuse it.
        """
        request = _checked_copy(self._state)
        request.input_ids = self._input_ids.copy()
        _prepare(request)
        return InferenceJob(request, self._devices)


def prepared(given: TokenizedGenerateReqInput) -> TokenizedGenerateReqInput:
    """Return a normalised copy that has an id. It shares only tensors with `given`."""
    request = _checked_copy(given)
    _prepare(request)
    return request


def is_prepared(request: TokenizedGenerateReqInput) -> bool:
    """Return whether `prepared` would take the request, and change nothing.

    This spares a built job the copying. The request's types must have been checked by encoding it.
    """
    given, rid = request.sampling_params, request.rid
    if not given.is_normalized or type(rid) is not str or not rid:
        return False
    before = given.encode()
    params = SamplingParams.decode(before)
    normalise(params, rid)
    return (
        params.encode() == before
        and request.return_logprob == wants_logprobs(request)
        and type(request.input_ids) is list
        and not (objection_to(params) or _objection_to_prompt(request.input_ids))
    )


def _prepare(request: TokenizedGenerateReqInput) -> None:
    if request.rid is None:
        request.rid = os.urandom(16).hex()
    if not isinstance(request.rid, str) or not request.rid:
        raise InvalidJobError(f"rid must be one string, and not empty: got {quoted(request.rid)}")
    normalise(request.sampling_params, request.rid)
    request.return_logprob = wants_logprobs(request)
    objection = _objection_to_prompt(request.input_ids) or objection_to(request.sampling_params)
    if objection is not None:
        raise InvalidJobError(objection)


def _objection_to_prompt(input_ids: list[int] | None) -> str | None:
    if input_ids and backends.active.are_below(input_ids, _USUAL_IDS):
        return None
    return objection_to_prompt(input_ids)


def _checked_copy(request: TokenizedGenerateReqInput) -> TokenizedGenerateReqInput:
    """The codec checks every type, and gives plain values back for NumPy's, tuples and sets."""
    return TokenizedGenerateReqInput.decode_frames(request.encode_frames())


def _devices(engines: Any) -> tuple[int, ...]:
    is_several = isinstance(engines, Iterable) and getattr(engines, "ndim", None) != 0
    devices = tuple(dict.fromkeys(_indexes("devices", engines if is_several else [engines])))
    if not devices:
        raise InvalidJobError("devices is empty: name at least one engine")
    return devices


def _indexes(name: str, values: Any) -> list[int]:
    if type(values) is not list:
        values = values.tolist() if hasattr(values, "tolist") else values
        if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
            raise InvalidJobError(f"{name} takes integers, not {type(values).__name__}")
    items = list(values)
    if backends.active.are_below(items, _USUAL_IDS):
        return items
    for position, item in enumerate(items):
        try:
            items[position] = operator.index(item)
        except TypeError:
            items[position] = -1
        if items[position] < 0 or isinstance(item, bool):
            reason = f"must be an integer of 0 or more, not {quoted(item)}"
            raise InvalidJobError(f"{name}[{position}] {reason}")
    return items

"""Generation requests that are checked and normalised before they are sent."""

import operator
import os
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, SupportsIndex, final

from ts_wire.client.native import short_cuts
from ts_wire.codec import backends
from ts_wire.messages.generate import SamplingParams, SessionParams, TokenizedGenerateReqInput
from ts_wire.messages.multimodal import MultimodalInputs
from ts_wire.protocol.errors import InvalidJobError
from ts_wire.rules.requests import (
    LARGEST_VOCABULARY,
    normalise,
    objection_to,
    objection_to_prompt,
    wants_logprobs,
)
from ts_wire.text import quoted

# The native core checks ids up to here at a glance. Any others are looked at one by one.
_USUAL_IDS = (1 << 30) - 1
_set = object.__setattr__


@final
@dataclass(frozen=True, slots=True)
class InferenceJob:
    """What `InferenceJobBuilder` builds. Submitting it gives its token stream.

    Each submission is a new sample: from the second on, a job gets another id and another seed,
    unless its builder was given them.

    Attributes:
        devices: The engines that may run it; the least busy one does. None means all.
    """

    request: TokenizedGenerateReqInput
    devices: tuple[int, ...] | None = None
    # The checked request, until someone asks for `request` and may change it. Its prompt is an
    # array, which is far cheaper than a list to keep, and to encode.
    _sealed: TokenizedGenerateReqInput | None = field(
        default=None, init=False, compare=False, repr=False
    )
    # The id and the seed that `build` made up, if it did, and an item until they have been used.
    _made_up: tuple[str, int | None, list[None]] | None = field(
        default=None, compare=False, repr=False, kw_only=True
    )

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """`build` leaves `request` unset, and it is made here at its first use."""
            if name != "request":
                raise AttributeError(f"'InferenceJob' object has no attribute {name!r}")
            if (sealed := self._sealed) is not None:
                _set(self, "request", sealed.decode_frames(sealed.encode_frames()))
                _set(self, "_sealed", None)
            return object.__getattribute__(self, name)


@final
class InferenceJobBuilder:
    """The first step towards a job. Every step returns a new builder, so one can be reused."""

    def __init__(self, input_ids: Iterable[SupportsIndex]) -> None:
        self._input_ids = _prompt(input_ids)
        self._devices: tuple[int, ...] | None = None

    def with_devices(
        self, engines: SupportsIndex | Iterable[SupportsIndex]
    ) -> "InferenceJobBuilder":
        """Name the engines that may run the job, by index."""
        builder = InferenceJobBuilder(())
        builder._input_ids, builder._devices = self._input_ids, _devices(engines)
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
        return ReadyJobBuilder(request.encode_frames(), self._input_ids, self._devices)

    if not TYPE_CHECKING:
        # Hidden, so that a type checker rejects the call too.

        def build(self):
            raise InvalidJobError("call with_state(SamplingParams(...)) before build()")


@final
class ReadyJobBuilder:
    """A builder that has its state, and so can build. It keeps that state encoded."""

    def __init__(
        self,
        state: list[bytes | memoryview],
        input_ids: "array[int]",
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
        request = TokenizedGenerateReqInput.decode_frames(self._state)
        params = request.sampling_params
        has_rid, has_seed = request.rid is not None, params.seed is not None
        _prepare(request, None if self._input_ids else objection_to_prompt(None))
        made_up = None if has_rid else (str(request.rid), None if has_seed else params.seed, [None])
        request.input_ids = self._input_ids  # type: ignore[assignment]
        job = object.__new__(InferenceJob)
        _set(job, "devices", self._devices)
        _set(job, "_sealed", request)
        _set(job, "_made_up", made_up)
        return job


def prepared(given: TokenizedGenerateReqInput) -> TokenizedGenerateReqInput:
    """Return a normalised copy that has an id. It shares only tensors with `given`."""
    # The codec checks every type, and gives plain values back for NumPy's, tuples and sets.
    request = TokenizedGenerateReqInput.decode_frames(given.encode_frames())
    ids = request.input_ids
    is_plain = ids and backends.active.are_below(ids, _USUAL_IDS)
    _prepare(request, None if is_plain else objection_to_prompt(ids))
    return request


def checked_request(job: InferenceJob) -> TokenizedGenerateReqInput:
    """Return what to send for one submission of the job. The caller must not change it."""
    sealed = job._sealed
    request = job.request if sealed is None else sealed
    if job._made_up is not None and request.rid == job._made_up[0]:
        _, seed, unused = job._made_up
        try:
            unused.pop()
        except IndexError:
            params = request.sampling_params
            if type(params) is SamplingParams and params.seed == seed:
                params = replace(params, seed=None)
            return prepared(replace(request, rid=None, sampling_params=params))
    return prepared(request) if sealed is None else sealed


def _prepare(request: TokenizedGenerateReqInput, objection_to_ids: str | None) -> None:
    if request.rid is None:
        request.rid = os.urandom(16).hex()
    if not isinstance(request.rid, str) or not request.rid:
        raise InvalidJobError(f"rid must be one string, and not empty: got {quoted(request.rid)}")
    normalise(request.sampling_params, request.rid)
    request.return_logprob = wants_logprobs(request)
    objection = objection_to_ids or objection_to(request.sampling_params)
    if objection is not None:
        raise InvalidJobError(objection)


def _devices(engines: Any) -> tuple[int, ...]:
    is_several = isinstance(engines, Iterable) and getattr(engines, "ndim", None) != 0
    devices = tuple(dict.fromkeys(_indexes("devices", engines if is_several else [engines])))
    if not devices:
        raise InvalidJobError("devices is empty: name at least one engine")
    return devices


def _prompt(values: Any) -> "array[int]":
    if type(values) is not list and hasattr(values, "tolist"):
        values = values.tolist()
    native = short_cuts()
    packed: array[int] | None = None if native is None else native.packed_ids(values)
    return packed or array("i", _indexes("input_ids", values))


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
        if not 0 <= items[position] < LARGEST_VOCABULARY or isinstance(item, bool):
            reason = f"must be an integer from 0 to {LARGEST_VOCABULARY - 1:,}, not {quoted(item)}"
            raise InvalidJobError(f"{name}[{position}] {reason}")
    return items

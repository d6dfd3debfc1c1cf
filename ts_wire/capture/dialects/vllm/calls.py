"""What vLLM's utility calls do to an engine, and what their results mean.

`_METHODS` has a function for each method that matters. It takes the method's arguments, with vLLM's
defaults, and returns the attributes of `CallSent` that describe the call.
"""

import re
from collections.abc import Callable
from typing import Any, TypeAlias

from ts_wire.capture.dialects.vllm.classes import UtilityCall
from ts_wire.messages import control
from ts_wire.messages.control_families import LONG_TIMEOUT
from ts_wire.observer.meanings import CallAnswered, CallSent
from ts_wire.wording import value_text

_Facts: TypeAlias = dict[str, Any]
_MODES = ("abort", "wait", "keep")
# Trainers add methods of their own to the workers, so a load is known by the words in its name.
_LOAD = re.compile(r"(update|load|sync|receive)\w{0,40}_(weight|param|model|checkpoint)")
# An engine carries out a call on its one loop, so it sends nothing for as long as that takes.
_SLOW: _Facts = {"seconds": LONG_TIMEOUT}


def call_sent(call: UtilityCall) -> CallSent:
    describe = _METHODS.get(call.method)
    facts: _Facts = {"operation": None} | (describe(*call.args) if describe else {})
    name, content = f"UtilityCall {value_text(call.method)[1:-1]}", (call.method, call.args)
    return CallSent(name, call.call_id, True, content, is_translated=True, **facts)


def call_answered(output: Any) -> CallAnswered | None:
    call_id, failure = getattr(output, "call_id", None), getattr(output, "failure_message", None)
    # An engine uses negative ids for notices that nobody asked for.
    if not isinstance(call_id, int) or call_id < 0:
        return None
    result, message = result_of(output), "" if failure is None else str(failure)
    state = result if isinstance(result, bool) else None
    word = "refused" if failure is None else "failed"
    return CallAnswered(call_id, True, failure is None, message, state, word, True, result)


def result_of(output: Any) -> Any:
    """A result travels behind a note of its type."""
    result = getattr(output, "result", None)
    return result[1] if isinstance(result, list) and len(result) == 2 else result


def _pause(mode: Any = "abort", clear_cache: Any = True, *_: Any) -> _Facts:
    return {
        "operation": control.PauseSchedulerReqInput(mode=mode) if mode in _MODES else None,
        "waits_for_requests": mode == "wait",
        "clears_cache": clear_cache is True,
    }


def _sleep(level: Any = 1, mode: Any = "abort", *_: Any) -> _Facts:
    """Level 0 only pauses. Level 1 also moves the weights off the device, and 2 discards them."""
    if level == 0:
        return _pause(mode, False)
    release = control.ReleaseMemoryOccupationReqInput()
    return _pause(mode) | {"operation": release, "discards_weights": level == 2}


def _release_cache(*_: Any) -> _Facts:
    release = control.ReleaseMemoryOccupationReqInput(tags=["kv_cache"])
    return {"operation": release, "waits_for_requests": False, "clears_cache": True}


def _resume(*_: Any) -> _Facts:
    return {"operation": control.ResumeSchedulerReqInput()}


def _wake(tags: Any = None, *_: Any) -> _Facts:
    """The tag `scheduling` names no memory. Any wake that leaves nothing asleep ends a pause."""
    regions = [str(tag) for tag in tags if tag != "scheduling"] if isinstance(tags, list) else None
    wake = control.ResumeMemoryOccupationReqInput(tags=regions)
    return {"operation": wake, "read_reply": _says_if_awake}


def _prepare_checkpoint(mode: Any = "wait", *_: Any) -> _Facts:
    """It answers at once, and drains afterwards."""
    return _pause(mode) | {"waits_for_requests": False, "read_reply": _text_refuses}


def _call_workers(method: Any = None, *_: Any) -> _Facts:
    if isinstance(method, str) and _LOAD.search(method[:200]):
        load = control.UpdateWeightFromDiskReqInput(model_path=method, flush_cache=False)
        return {"operation": load}
    return _SLOW


def _set_version(version: Any = None, *_: Any) -> _Facts:
    return {"read_reply": lambda reply: _note_version(reply, version)}


def _false_refuses(reply: CallAnswered) -> None:
    if reply.result is False:
        reply.success, reply.state = False, None


def _text_refuses(reply: CallAnswered) -> None:
    if isinstance(reply.result, str):
        reply.success, reply.message = False, reply.result


def _says_if_awake(reply: CallAnswered) -> None:
    reply.is_awake = reply.state


def _note_version(reply: CallAnswered, version: object) -> None:
    if reply.success and isinstance(version, str):
        reply.weight_version = version


_METHODS: dict[str, Callable[..., _Facts]] = {
    "pause_scheduler": _pause,
    "pause_generation": _pause,
    "resume_scheduler": _resume,
    "is_scheduler_paused": lambda *_: {"operation": control.IsSchedulerPausedReqInput()},
    "sleep": _sleep,
    "release_kv_cache_memory": _release_cache,
    "wake_up": _wake,
    "checkpoint_prepare": _prepare_checkpoint,
    "checkpoint_restore": lambda *_: _resume() | _SLOW,
    "reset_prefix_cache": lambda *_: {
        "operation": control.FlushCacheReqInput(),
        "read_reply": _false_refuses,
    },
    "collective_rpc": _call_workers,
    "set_weight_version": _set_version,
    "get_weight_version": lambda *_: {"read_reply": lambda r: _note_version(r, r.result)},
    **dict.fromkeys(
        ("add_lora", "profile", "save_sharded_state", "compute_weight_checksums"), lambda *_: _SLOW
    ),
    **dict.fromkeys(("reinitialize_distributed", "commit_prepared_elastic_ep"), lambda *_: _SLOW),
}
# The names that tell nothing about a user: an engine's methods, and then its workers'.
PUBLIC_NAMES = f"""
    {" ".join(_METHODS)} get_supported_tasks reset_mm_cache reset_encoder_cache is_scheduler_paused
    is_sleeping is_inference_ready check_health_generate checkpoint_state execute_dummy_batch
    remove_lora list_loras pin_lora
    update_weights reload_weights init_weight_transfer_engine start_weight_update
    finish_weight_update
    """

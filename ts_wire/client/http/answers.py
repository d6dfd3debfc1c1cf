"""What a response means: a yes, a refusal or an error. There is no I/O here.

A refusal is an engine's own no, and so a result. Whatever says nothing of the engine's will is an
error, and its `was_sent` is False where the request cannot have been carried out.
"""

from typing import Any

from ts_wire.client.http.exchange import NOT_JSON, Response
from ts_wire.client.http.secret import VARIABLE, Secret
from ts_wire.messages.conventions import Outcome
from ts_wire.protocol.errors import (
    BrokenReplyError,
    CallError,
    CallTimeoutError,
    EngineDeadError,
    UnsupportedError,
)

_LONGEST_QUOTE = 300
_NO_ROUTE = (404, 405, 422, 501)
_NO_ENTRY = (401, 403)
_PARTIAL = (206, 207)
_FROM_A_PROXY: dict[int, type[CallError]] = {502: EngineDeadError, 504: CallTimeoutError}
# The status that stands for each of a gateway's own errors. A selector's answer gives none.
_STATUS_OF = {
    "upstream_timeout": 504,
    "no_control_endpoint": 422,
    "unsupported_connection_mode": 422,
}


def outcome_of(response: Response, secret: Secret) -> Outcome:
    """Return what a worker said of an operation, or raise a `CallError`."""
    status, body = response
    if not isinstance(body, dict) or status in _NO_ROUTE + _NO_ENTRY or status in _FROM_A_PROXY:
        raise error_of(response, secret)
    message = secret.hide(_message(body))
    # A gateway's own routes, to which an engine's second port passes a flush on, say `status`.
    says_yes = body.get("success", body.get("status") in ("ok", "success")) is True
    says_no = body.get("success") is False or body.get("status") in ("error", "partial_success")
    if says_no or status in _PARTIAL:
        return Outcome(False, message or f"refused with status {status}")
    if status != 200 or not says_yes:
        raise error_of(response, secret)
    if body.get("workers_flushed") == 0 or body.get("total_zmq_workers_skipped"):
        return Outcome(False, f"the gateway left workers unflushed: {message}")
    return Outcome(True, message)


def value_of(response: Response, key: str, secret: Secret) -> Any:
    """Return a field of a query's answer, or raise a `CallError`."""
    if response.status == 200 and isinstance(response.body, dict) and key in response.body:
        return response.body[key]
    raise error_of(response, secret)


def error_of(response: Response, secret: Secret) -> CallError:
    """Return the error for a response that is not the answer that was asked for."""
    status, body = response
    # A body that is not JSON is never quoted: it could hold the token in any spelling.
    words = secret.hide(_message(body))[:_LONGEST_QUOTE] if isinstance(body, dict) else ""
    said = f"status {status}" + (f", {words!r}" if words else "")
    if status in _NO_ENTRY:
        remedy = "the token was not accepted" if secret else f"give a token, or set {VARIABLE}"
        return CallError(f"{said}: {remedy}")
    if status in _NO_ROUTE:
        return UnsupportedError(f"{said}: it does not serve this")
    if 300 <= status < 400:
        return UnsupportedError(f"{said}: redirects are not followed, so give the final URL")
    error: CallError
    if status in _FROM_A_PROXY:
        error = _FROM_A_PROXY[status](said)
    elif body is NOT_JSON:
        error = BrokenReplyError(f"{said}: the body is not JSON")
    else:
        error = BrokenReplyError(f"{said}: the body does not hold the answer")
    error.was_sent = True
    return error


def unwrapped(response: Response, worker_id: str) -> Response:
    """Return the worker's own response from inside a gateway's, or else the gateway's."""
    status, body = response
    if not isinstance(body, dict):
        return response
    if isinstance(results := body.get("results"), dict):
        # The answer to a selector, where a worker that was not reached is only in `failed`.
        match results.get(worker_id), body.get("failed"):
            case dict(entry), _:
                body = entry
            case None, [dict(failure)]:
                return Response(_STATUS_OF.get(str(failure.get("error")), 502), failure)
    if isinstance(body.get("status"), int) and "body" in body:
        return Response(body["status"], NOT_JSON if isinstance(body["body"], str) else body["body"])
    return Response(_STATUS_OF.get(str(body.get("error")), status), body)


def _message(body: dict[str, Any]) -> str:
    error = body.get("error")
    places = body.get("message"), body.get("detail"), error
    if isinstance(error, dict):
        places = *places[:2], error.get("message")
    return next((text for text in places if isinstance(text, str)), "")

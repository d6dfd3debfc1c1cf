"""What each kind of call does at one worker. All checks come first, so a bad call sends nothing."""

import json
import re
from collections.abc import Sequence
from typing import Any, final

from ts_wire.client.http import ABORT_ROUTE
from ts_wire.client.http.switches import Switchboard
from ts_wire.client.http.workers import Action, Visit
from ts_wire.client.session.results import NO_VERSION, VERSION_METHOD
from ts_wire.client.session.submissions import vetted
from ts_wire.errors import EncodeError
from ts_wire.messages.calls import ControlCall
from ts_wire.messages.control_families import SHORT_TIMEOUT, ControlRequest
from ts_wire.messages.conventions import Outcome
from ts_wire.protocol import methods
from ts_wire.protocol.errors import BrokenReplyError, UnsupportedError
from ts_wire.text import counted, quoted


@final
class Actions:
    """Makes actions. Those that change what a worker is or holds go through `switchboard`."""

    def __init__(self) -> None:
        self.switchboard = Switchboard(
            abort_route=_posting(ABORT_ROUTE, {"abort_all": True}),
            abort_pause=_posting("pause_generation", {"mode": "abort"}),
            resume=_posting("continue_generation", {}),
        )

    def operation(self, request: ControlRequest[Any], more: dict[str, Any] | None = None) -> Action:
        method = methods.method_of(request)
        if not method.is_served:
            raise UnsupportedError(f"{request.tag()} has no HTTP route: it needs a ZMQ link")
        vetted(request)
        post = _posting(method.name, (more or {}) | methods.body_of(request))
        return self.switchboard.following(request, post)

    def named(self, name: str, args: list[Any]) -> tuple[Action, float]:
        """Return the action for a call by name, and its default timeout."""
        ControlCall(call_id=0, method=name, args=args).encode()
        body = args[0] if args else {}
        if name == VERSION_METHOD:
            return _weight_version, SHORT_TIMEOUT
        if name == ABORT_ROUTE:
            return self._abort_by_body(body), SHORT_TIMEOUT
        try:
            request = methods.request_of(ControlCall(call_id=0, method=name, args=args))
        except UnsupportedError:
            # A method that we do not know may be a newer engine's.
            return _posting(name, body), SHORT_TIMEOUT
        return self.operation(request, _strays(name, body)), request.default_timeout()

    def _abort_by_body(self, body: object) -> Action:
        match body:
            case {"abort_all": True}:
                return self.switchboard.abort_all
            case {"rid": str(rid)} if rid:
                return aborting([rid])
        # A frontend would do nothing, and report success.
        raise EncodeError(f"{ABORT_ROUTE} needs a rid, or abort_all set to true")


def aborting(rids: Sequence[str]) -> Action:
    posts = [_posting(ABORT_ROUTE, {"rid": rid}) for rid in rids]

    async def action(visit: Visit) -> Outcome:
        if not visit.worker.has_frontend:
            raise UnsupportedError(
                "the gateway cannot abort by id here: close the request's own connection"
            )
        return min([await post(visit) for post in posts], default=Outcome(True, ""))

    return action


def _strays(name: str, body: object) -> dict[str, Any]:
    """Return the keys that name no field. They are passed on, for an engine that knows them."""
    fields = methods.body_fields(name)
    items = body.items() if isinstance(body, dict) else ()
    return {key: value for key, value in items if key not in fields}


def _posting(route: str, body: object) -> Action:
    if not re.fullmatch(r"\w+", route, re.ASCII):
        raise UnsupportedError(f"{quoted(route)} is not a method's name")
    if not isinstance(body, dict):
        raise UnsupportedError(f"{route}: an HTTP body is one map of fields")
    try:
        content = json.dumps(body, allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise EncodeError(f"{route}: the body cannot be written as JSON: {error}") from None
    return lambda visit: visit.post(route, content)


async def _weight_version(visit: Visit) -> Outcome:
    version = await visit.get(VERSION_METHOD, "weight_version")
    if not isinstance(version, (str, int)):
        raise UnsupportedError(NO_VERSION)
    return Outcome(True, visit.secret.hide(str(version)))


async def flush_if_idle(visit: Visit) -> Outcome:
    """A stock frontend reports a refused flush as done, so ask for its load before and after."""
    if busy := await _why_busy(visit):
        return Outcome(False, busy)
    outcome = await visit.post("flush_cache", b"{}")
    if outcome.success and (busy := await _why_busy(visit)):
        return Outcome(False, busy)
    return outcome


async def _why_busy(visit: Visit) -> str:
    """Return why the worker is not known to be idle, or "" if it is, or has no way to say."""
    if not visit.worker.has_frontend:
        return ""
    try:
        ranks = await visit.get("v1/loads", "loads")
        requests = sum(int(rank["num_reqs"]) for rank in ranks)
    except UnsupportedError:
        return ""
    except (TypeError, KeyError, ValueError, OverflowError):
        raise BrokenReplyError("/v1/loads does not give num_reqs for each rank") from None
    if requests:
        return f"{visit.worker.name} has {counted(requests, 'request')}"
    return "" if ranks else f"a rank of {visit.worker.name} has not reported its load lately"

"""Finds the workers behind the URLs, and asks them all at once.

A URL that lists workers at `/v1/rl/workers` is a gateway, and is asked again for every call, since
workers come and go. Any other is an engine. Each URL proceeds by itself, so one that hangs holds
no other up.

A gateway's workers get one request each, through the gateway. Its own fan-out runs 32 at a time,
which would hang a broadcast that 33 workers must join, and tells nothing until the last has
answered. Only the gateway can evaluate a selector, so the request then carries the selector
narrowed to that one worker, and "no workers match" means that the worker is left out.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, final
from urllib.parse import quote, urlencode

from ts_wire.client.http import answers
from ts_wire.client.http.exchange import Exchanger, Response
from ts_wire.messages.conventions import Outcome
from ts_wire.protocol.errors import (
    BrokenReplyError,
    CallCancelledError,
    CallError,
    CallTimeoutError,
    EngineDeadError,
    QueueFullError,
    UnsupportedError,
)
from ts_wire.sockets import descriptors

LEFT_OUT = Outcome(True, "the selector does not name this worker")
_POLL_SECONDS = 0.1


@final
@dataclass(frozen=True, slots=True)
class Worker:
    """An engine at `url`, or the worker with this `id` of the gateway at `url`.

    Attributes:
        has_frontend: False if the gateway talks to its schedulers itself, over ZMQ.
        twin_of: If the gateway lists its URL under several ids, the name that they would share.
    """

    name: str
    url: str
    id: str | None = None
    selector: str | None = None
    has_frontend: bool = True
    is_ready: bool = True
    twin_of: str | None = None

    def url_of(self, route: str) -> str:
        if self.id is None:
            return f"{self.url}/{route}"
        if self.selector is None:
            return f"{self.url}/v1/rl/workers/{quote(self.id, safe='')}/engine/{route}"
        query = urlencode({"selector": f"{self.selector},id={self.id}"})
        return f"{self.url}/v1/rl/engine/{route}?{query}"


class _NotSelectedError(Exception):
    pass


@final
class Visit:
    """One worker's part in one call. Until a URL's workers are known, one stands for them all.

    Attributes:
        is_over: Nobody waits for it any more. It may still hear its answer, but sends nothing new.
    """

    def __init__(self, worker: Worker, exchanger: Exchanger) -> None:
        self.worker, self.secret = worker, exchanger.secret
        self.ending: Outcome | CallError | None = None
        self.was_sent = False
        self.is_over = asyncio.Event()
        self._exchanger = exchanger

    async def post(self, route: str, body: bytes) -> Outcome:
        def on_sending() -> None:
            if self.is_over.is_set():
                raise CallCancelledError("the call has ended")
            self.was_sent = True

        response = await self._exchanger.exchange(self.worker.url_of(route), body, on_sending)
        try:
            return answers.outcome_of(self._own(response), self.secret)
        except _NotSelectedError:
            self.was_sent = False
            raise
        except CallError as error:
            self.was_sent = error.was_sent
            raise

    async def get(self, route: str, key: str) -> Any:
        response = await self._exchanger.exchange(self.worker.url_of(route), None)
        return answers.value_of(self._own(response), key, self.secret)

    def _own(self, response: Response) -> Response:
        if self.worker.id is None:
            return response
        match response:
            case 400, {"error": "no_workers_match"}:
                raise _NotSelectedError
            case 400, {"error": "invalid_selector"}:
                raise UnsupportedError(str(answers.error_of(response, self.secret)))
        return answers.unwrapped(response, self.worker.id)


# What a call does at one worker: one HTTP request, or a few.
Action: TypeAlias = Callable[[Visit], Awaitable[Outcome]]
# For each URL, or each worker that the caller named, its visits. It shows how far a call has come.
Progress: TypeAlias = list[list[Visit]]


@final
class HttpFleet:
    """`known` holds every worker that was ever found, by name, as it was last listed."""

    def __init__(self, urls: Sequence[str], selector: str | None, exchanger: Exchanger) -> None:
        self._urls, self._selector, self._exchanger = urls, selector, exchanger
        self._engines: set[str] = set()
        self.known: dict[str, Worker] = {}
        self._visits_running = 0

    async def ask(self, action: Action, names: Sequence[str] | None, progress: Progress) -> None:
        """Run the action for every worker, or for those named, whatever the selector says."""
        self._make_room(max(len(self._urls), len(self.known)) if names is None else len(names))
        if names is None:
            progress[:] = [[self._visit(Worker(url, url))] for url in self._urls]
            await asyncio.gather(*(self._ask_behind(visits, action) for visits in progress))
            return
        progress[:] = [[self._visit(Worker(name, name))] for name in names]
        if not self.known.keys() >= set(names):
            census: Progress = []
            await self.ask(_readiness, None, census)
            if unknown := [visit for [visit] in progress if visit.worker.name not in self.known]:
                # A URL that could not be asked may be why a name is unknown.
                progress[:] = [each for each in census if isinstance(each[0].ending, CallError)]
                for visit in unknown if not progress else ():
                    visit.ending = UnsupportedError("no worker has this name")
                    progress.append([visit])
                return
        progress[:] = [[self._visit(self.known[name])] for name in names]
        await asyncio.gather(*(self._run(visit, action) for [visit] in progress))

    async def census(self) -> list[str]:
        """Return the names of the workers that a call to all would reach."""

        async def is_selected(visit: Visit) -> Outcome:
            if visit.worker.selector is not None:
                await visit.get("get_weight_version", "weight_version")
            return Outcome(True, "")

        progress: Progress = []
        await self.ask(is_selected, None, progress)
        return [each.worker.name for at in progress for each in at if each.ending is not LEFT_OUT]

    async def wait_ready(self, progress: Progress) -> None:
        """Return once every worker is up, or one has a fault that waiting will not cure."""
        self._engines.clear()
        await self.ask(_readiness, None, progress)
        while any(_may_come_up(visit.ending) for visits in progress for visit in visits):
            await asyncio.sleep(_POLL_SECONDS)
            # The last round stays on show meanwhile, so that a timeout can say what was missing.
            latest: Progress = []
            self._engines.clear()
            await self.ask(_readiness, None, latest)
            progress[:] = latest

    def _make_room(self, connections: int) -> None:
        """Fail before a call reaches some workers, if descriptors would run out before the rest."""
        if (shortage := descriptors.make_room(self._visits_running + connections)) is not None:
            raise QueueFullError(shortage)

    def _visit(self, worker: Worker) -> Visit:
        return Visit(worker, self._exchanger)

    async def _ask_behind(self, visits: list[Visit], action: Action) -> None:
        [whole] = visits
        try:
            workers = await self._workers_at(whole.worker.url)
            if len(workers) > 1:
                self._make_room(len(workers))
        except CallError as error:
            whole.ending = error
            return
        if whole.is_over.is_set():
            return
        self.known.update((worker.name, worker) for worker in workers)
        visits[:] = [self._visit(replace(each, selector=self._selector)) for each in workers]
        await asyncio.gather(*(self._run(visit, action) for visit in visits))
        if all(visit.ending is LEFT_OUT for visit in visits):
            which = "no workers" if self._selector is None else "no worker that the selector names"
            whole.ending = Outcome(False, f"the gateway {whole.worker.url} has {which}")
            visits[:] = [whole]

    async def _run(self, visit: Visit, action: Action) -> None:
        self._visits_running += 1
        try:
            visit.ending = await action(visit)
        except _NotSelectedError:
            visit.ending = LEFT_OUT
        except CallError as error:
            visit.ending = error
        finally:
            self._visits_running -= 1
            visit.is_over.set()

    async def _workers_at(self, url: str) -> list[Worker]:
        if url not in self._engines:
            response = await self._exchanger.exchange(f"{url}/v1/rl/workers", None)
            match response:
                case 200, {"workers": list(entries)}:
                    return _named_apart([self._listed(url, entry) for entry in entries])
                case 404, _:
                    self._engines.add(url)
                case status, _ if status not in (200, 405, 501):
                    raise answers.error_of(response, self._exchanger.secret)
        if self._selector is not None:
            raise UnsupportedError("a selector needs a gateway that was started with --enable-rl")
        return [Worker(url, url)]

    def _listed(self, gateway: str, entry: object) -> Worker:
        match entry:
            case {"id": str(worker_id), "url": str(url), **facts} if (
                worker_id + url
            ).isprintable():
                # The worker's own URL only names it. Nothing is ever sent there.
                name = self._exchanger.secret.hide(url)
                if len(self._urls) > 1:
                    name += f" via {gateway}"
                return Worker(
                    name,
                    gateway,
                    worker_id,
                    has_frontend=facts.get("connection_mode") != "zmq",
                    is_ready=facts.get("health", "ready") == "ready",
                )
        raise BrokenReplyError("the gateway lists a worker without a readable id and url")


def _named_apart(workers: list[Worker]) -> list[Worker]:
    listings = Counter(each.name for each in workers)
    return [
        replace(each, name=f"{each.name} (id {each.id})", twin_of=each.name)
        if listings[each.name] > 1
        else each
        for each in workers
    ]


async def _readiness(visit: Visit) -> Outcome:
    if not visit.worker.is_ready:
        raise EngineDeadError("the gateway says that it is not ready")
    return Outcome(True, "")


def _may_come_up(ending: Outcome | CallError | None) -> bool:
    if isinstance(ending, Outcome):
        return not ending.success
    return isinstance(ending, (EngineDeadError, CallTimeoutError, BrokenReplyError))

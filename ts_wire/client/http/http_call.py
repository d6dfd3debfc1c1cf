"""A call over HTTP, and how the workers' answers make its result or its error."""

from dataclasses import dataclass, field
from typing import final

from ts_wire.client.http import WORKERS_NAMED
from ts_wire.client.http.workers import LEFT_OUT, Progress, Visit
from ts_wire.client.session.pending import Pending
from ts_wire.client.session.results import VERSION_METHOD, as_tagged_reply, note_versions, result_of
from ts_wire.messages.calls import ControlReplySlim
from ts_wire.messages.control_families import ControlOutput
from ts_wire.messages.conventions import Outcome
from ts_wire.protocol.errors import CallError
from ts_wire.text import counted


@final
@dataclass(slots=True, eq=False, kw_only=True)
class HttpCall(Pending):
    """`reply_type` is None for a call by name, whose replies are `ControlReplySlim`."""

    reply_type: type[ControlOutput] | None = None
    progress: Progress = field(default_factory=list)

    def visits(self) -> list[Visit]:
        return [each for visits in self.progress for each in visits]

    def has_failed(self) -> bool:
        endings = [each.ending for each in self.visits() if each.ending is not None]
        return self.error is not None or any(
            isinstance(each, CallError) or not each.success for each in endings
        )

    def end(self, kind: type[CallError] | None = None, reason: str = "") -> None:
        """Make the result or the error. `kind` and `reason` say why a call is cut short."""
        heard: dict[str, Outcome] = {}
        failures: dict[str, CallError] = {}
        for visit in self.visits():
            visit.is_over.set()
            name, ending = visit.worker.name, visit.ending
            if ending is None:
                ending = (kind or CallError)("no answer" if visit.was_sent else "not reached")
            if isinstance(ending, CallError):
                ending.was_sent = visit.was_sent
                failures[name] = ending.with_traceback(None)
            elif ending is not LEFT_OUT:
                heard[name] = ending
        slim = [
            ControlReplySlim(call_id=0, success=success, message=message, engine_index=index)
            for index, (success, message) in enumerate(heard.values())
        ]
        cls = self.reply_type
        replies = slim if cls is None else [as_tagged_reply(each, cls) for each in heard.values()]
        self.incarnations = {each.worker.name: each.worker.id for each in self.visits()}
        if kind is None and not failures:
            self.result = result_of(slim, list(heard))
            self.result.replies = replies
            if self.name == VERSION_METHOD:
                note_versions(self.result)
        else:
            count = f": {len(heard)} of {counted(len(heard) + len(failures), 'worker')} answered"
            error = (kind or type(next(iter(failures.values()))))(
                f"{self.name}{reason}{count if self.progress else ''}{_listed(failures)}"
            )
            error.replies, error.engines, error.failures = replies, list(heard), failures
            error.was_sent = any(each.was_sent for each in self.visits())
            self.error = error
        self.is_done = True
        self.notify()


def _listed(failures: dict[str, CallError]) -> str:
    named = [f"; {name}: {error}" for name, error in failures.items()]
    rest = len(named) - WORKERS_NAMED
    return "".join(named[:WORKERS_NAMED]) + (f"; and {rest:,} more" if rest > 0 else "")

"""A call over HTTP, and how the workers' answers make its result or its error."""

from dataclasses import dataclass, field
from typing import Any, final

from ts_wire.client.http import VERSION_ROUTE, WORKERS_NAMED
from ts_wire.client.http.fleet import LEFT_OUT, Progress
from ts_wire.client.session.pending import Pending
from ts_wire.client.session.results import result_of
from ts_wire.messages.calls import ControlReplySlim
from ts_wire.messages.control_families import ControlOutput
from ts_wire.messages.conventions import Outcome
from ts_wire.protocol.errors import CallError
from ts_wire.text import counted, quoted


@final
@dataclass(slots=True, eq=False, kw_only=True)
class HttpCall(Pending):
    """`reply_type` is None for a call by name, whose replies are `ControlReplySlim`."""

    reply_type: type[ControlOutput] | None = None
    progress: Progress = field(default_factory=list)

    def end(self, kind: type[CallError] | None = None, reason: str = "") -> None:
        """Make the result or the error. `kind` and `reason` say why a call is cut short."""
        heard: dict[str, Outcome] = {}
        failures: dict[str, CallError] = {}
        for visit in [each for visits in self.progress for each in visits]:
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
        replies = slim if self.reply_type is None else list(map(self._typed, heard.values()))
        if kind is None and not failures:
            self.result = result_of(slim, list(heard))
            self.result.replies = replies
            self._note_disagreement(heard)
        else:
            count = f"{len(heard)} of {counted(len(heard) + len(failures), 'worker')} answered"
            error = (kind or type(next(iter(failures.values()))))(
                f"{self.name}{reason}: {count}{_listed(failures)}"
            )
            error.replies, error.engines, error.failures = replies, list(heard), failures
            error.was_sent = any(each.was_sent for visits in self.progress for each in visits)
            self.error = error
        self.is_done = True
        self.notify()

    def _typed(self, outcome: Outcome) -> Any:
        assert self.reply_type is not None
        # A refusal fills in the fields that HTTP does not carry.
        reply: Any = self.reply_type.refusal(outcome.message)
        reply.success = outcome.success
        return reply

    def _note_disagreement(self, heard: dict[str, Outcome]) -> None:
        versions = list(dict.fromkeys(each.message for each in heard.values()))
        if self.result and self.name == VERSION_ROUTE and len(versions) > 1:
            shown = ", ".join(map(quoted, versions[:WORKERS_NAMED]))
            self.result.disagreement = f"the workers disagree on weight_version ({shown})"
            self.result.message = self.result.disagreement


def _listed(failures: dict[str, CallError]) -> str:
    named = [f"; {name}: {error}" for name, error in failures.items()]
    rest = len(named) - WORKERS_NAMED
    return "".join(named[:WORKERS_NAMED]) + (f"; and {rest:,} more" if rest > 0 else "")

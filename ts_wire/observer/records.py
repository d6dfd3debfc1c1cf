"""What a timeline reports once it is over: a request, a call, or a stretch of an engine's state.

`start` and `end` are seconds since the capture's first message, like `Entry.elapsed`. Other times
are lengths in seconds. Whatever the capture does not tell is None. An `index` is a message's
number, and `frontend` counts the capture's conversations from 1.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias, final


class Stall(NamedTuple):
    """A long wait for a request's next token.

    Attributes:
        cause: What held the request, if the capture shows it.
        since: The index of the call that began that.
    """

    start: float
    end: float
    cause: str | None
    since: int | None


@final
@dataclass(slots=True, kw_only=True)
class RequestRecord:
    """One generate request, from its message to its end.

    Attributes:
        index: That of its first message in the capture, as `last_index` is of its last.
        is_whole: The capture holds the request itself. Otherwise it starts at an output.
        tokens: How many output tokens the capture holds.
        first_token: The wait for the first of them.
        usual_gap: The median time between two outputs.
        longest_gap: The longest such time. A wait that no output ended counts too.
        paused: How long a pause or released memory held it.
        weight_versions: Those that its tokens came from, in order. None stands for the weights
            that the engine had before any load was seen, and `#12` for an unlabelled load.
        ending: The engine's finish reason, such as `stop`, `length` or `abort`; `cancelled` by the
            frontend; `lost` with its engine; `replaced` by a request with its id; or `unfinished`.
        is_faulty: A fault is about this request.
        prompt: As text, like `output`, if the timeline has a tokenizer.
    """

    rid: str
    frontend: int
    engine: int | None
    index: int
    last_index: int
    is_whole: bool
    start: float | None
    duration: float | None
    prompt_tokens: int | None
    tokens: int
    first_token: float | None
    usual_gap: float | None
    longest_gap: float | None
    paused: float | None
    stalls: list[Stall] = field(default_factory=list)
    weight_versions: list[str | None] = field(default_factory=list)
    ending: str
    is_faulty: bool = False
    prompt: str | None = None
    output: str | None = None


@final
@dataclass(slots=True, kw_only=True)
class CallRecord:
    """One engine's share of a call, from its message to that engine's reply.

    Attributes:
        name: The request's tag, with the method if it is a call by name.
        end: When the reply came; for an unanswered call, when the capture ended, if it tells.
        message: What the engine said.
        cause: Why it refused, was slow or did not answer, if the capture shows it.
    """

    name: str
    frontend: int
    engine: int | None
    index: int
    reply_index: int | None
    start: float | None
    end: float | None
    outcome: Literal["ok", "refused", "unanswered"]
    message: str = ""
    cause: str | None = None


@final
@dataclass(slots=True, kw_only=True)
class StateRecord:
    """A stretch in which an engine did not simply run. `loading` and `stalled` may overlap others.

    Attributes:
        engine: None for all of the frontend's: the ranks of the internal link share one state.
        detail: The pause's mode, the released regions, the version being loaded, or what is owed.
        index: That of the call that began it.
        last_index: That of the message that ended it, or None if the capture ended first.
    """

    state: Literal["draining", "paused", "asleep", "loading", "stalled", "gone"]
    frontend: int
    engine: int | None
    detail: str
    index: int
    last_index: int | None
    start: float | None
    end: float | None


Record: TypeAlias = RequestRecord | CallRecord | StateRecord
RecordTaker: TypeAlias = Callable[[Record], None]

"""How each engine is doing, in words that name no request and quote no prompt."""

from collections.abc import Iterator, Sequence
from math import inf
from typing import Literal, NamedTuple, TypeAlias, final, get_args

from ts_wire.observer.debts import Outlook
from ts_wire.observer.engines import Engines, ObservedEngine
from ts_wire.observer.watchdog import Watchdog
from ts_wire.text import counted
from ts_wire.wording import duration_text

# The worst comes first.
Condition: TypeAlias = Literal["stalled", "gone", "unknown", "asleep", "paused", "working", "idle"]
_UNHEARD = "it has not been heard"


@final
class EngineCondition(NamedTuple):
    """One engine at one time.

    Attributes:
        name: By its number, or else by its connection.
        reason: What shows the state, or "".
        running: How many requests it has.
        tokens: How many it has sent so far.
        silent_for: The seconds since its latest output.
        calls: How many it has yet to answer.
    """

    frontend: int
    engine: int | None
    name: str
    state: Condition
    reason: str
    running: int
    tokens: int
    silent_for: float | None
    calls: int


@final
class Health(NamedTuple):
    """All engines at one time.

    Attributes:
        state: That of the worst.
        text: One sentence on it.
        is_well: Every engine was seen to work or to be idle.
    """

    state: Condition
    text: str
    is_well: bool
    engines: Sequence[EngineCondition]


def health_of(engines: Sequence[EngineCondition]) -> Health:
    if not engines:
        return Health("unknown", "no engine was heard, so its state cannot be told", False, engines)
    worst = min(engines, key=lambda each: get_args(Condition).index(each.state))
    alike = sum(each.state == worst.state for each in engines)
    is_well = worst.state in ("working", "idle")
    name = worst.name
    if any(each.frontend != worst.frontend for each in engines):
        name += f" of frontend {worst.frontend}"
    text = f"{name} is {worst.state}"
    if worst.state == "unknown":
        text = f"the state of {name} cannot be told"
    text += f": {worst.reason}" if worst.reason else ""
    if is_well and alike > 1:
        text = f"{alike:,} engines are {worst.state}"
    elif alike > 1:
        text += f" (and likewise {alike - 1:,} more)"
    return Health(worst.state, text, is_well, engines)


def merged(twins: Sequence[EngineCondition]) -> EngineCondition:
    """Return one engine's condition, from what each of its frontends has seen."""
    # A frontend that has not heard the engine knows less than one that has.
    order = [*(each for each in get_args(Condition) if each != "unknown"), "unknown"]
    silences = [each.silent_for for each in twins if each.silent_for is not None]
    return min(twins, key=lambda each: order.index(each.state))._replace(
        frontend=twins[0].frontend,
        running=sum(each.running for each in twins),
        tokens=sum(each.tokens for each in twins),
        silent_for=min(silences, default=None),
        calls=sum(each.calls for each in twins),
    )


def conditions(
    frontend: int, engines: Engines, watchdog: Watchdog, now: float | None
) -> Iterator[EngineCondition]:
    outlook, everyone = watchdog.look(now), engines.all()
    found = {each: _condition(each, engines, watchdog, outlook, now) for each in everyone}
    untied = sum(not each.is_tied and each.heard is not None for each in engines.present.values())
    for engine in sorted(everyone, key=lambda each: (each.number is None, each.number or 0)):
        silence, calls = engine.silence, len(outlook.calls.get(engine, ()))
        state, reason = found[engine]
        has_news = engine.requests or engine.death or silence.gave_up or silence.invited or calls
        if engine.key is None:
            # The pool has a row only where it tells something that those of the ranks do not.
            ranks = [found[each][0] for each in everyone if each is not engine]
            if state in ranks or not (has_news or (engine.heard and not ranks)):
                continue
        elif engine.number is None and reason == _UNHEARD and untied:
            # This input is that of an engine which has a row for its outputs.
            untied -= 1
            continue
        # A report counts the requests of all frontends.
        report = silence.report if len(engine.twins) == 1 else None
        running = max(len(engine.requests), report.running if report else 0)
        heard_at = None if engine.heard is None else engine.heard.elapsed
        silent_for = None if now is None or heard_at is None else max(0.0, now - heard_at)
        yield EngineCondition(
            frontend, engine.number, engine.name, state, reason, running, engine.tokens, silent_for,
            calls,
        )  # fmt: skip


def _condition(
    engine: ObservedEngine,
    engines: Engines,
    watchdog: Watchdog,
    outlook: Outlook,
    now: float | None,
) -> tuple[Condition, str]:
    silence, hold = engine.silence, engine.state.likely.hold
    if engine.death is not None:
        return "gone", engine.death.text
    if engine in outlook.outages:
        return "stalled", watchdog.reason(engine, now or watchdog.now, outlook)
    doing = [
        f"{call.sent.name} has had no reply{_for(now, delivery.elapsed)}"
        for call, delivery in outlook.calls.get(engine, ())[:1]
    ]
    if hold is not None and hold.state != "draining":
        what = f"{hold.detail} released" if hold.state == "asleep" else f"mode {hold.detail}"
        since = f"{what + ', ' if hold.detail else ''}since #{hold.index}"
        return "asleep" if hold.state == "asleep" else "paused", "; ".join([since, *doing])
    if silence.invited is not None:
        return "unknown", f"it has not finished its handshake{_for(now, silence.invited.elapsed)}"
    report = silence.report
    waiting = sum(len(each.requests) for each in engine.twins)
    waiting = waiting or (report.running + report.waiting if report else 0)
    if waiting:
        # Half the patience without a token is not yet a stall, but no longer a sign of health.
        stale = (now or 0) - watchdog.patience / 2
        last_token = engines.last_token_of(engine)
        if last_token > stale or (silence.since > stale and last_token > stale - watchdog.patience):
            return "working", "it is draining" if hold else ""
        since_time = silence.moved.elapsed if silence.moved and not silence.at else silence.since
        requests = counted(waiting, "request has", "requests have")
        return "unknown", "; ".join([f"{requests} had no output{_for(now, since_time)}", *doing])
    if silence.gave_up:
        return "unknown", f"{counted(silence.gave_up, 'caller')} gave up since its last token"
    if doing:
        return "unknown", doing[0]
    if silence.heard_at == -inf and not (silence.reported and report):
        return "unknown", _UNHEARD
    return "idle", ""


def _for(now: float | None, since: float | None) -> str:
    seconds = 0 if now is None or since is None else now - since
    return f" for {duration_text(seconds)}" if seconds > 0 else ""

"""Says what has held the requests that do not end."""

from collections.abc import Collection

from ts_wire.messages.control_families import SHORT_TIMEOUT
from ts_wire.observer.debts import Outlook
from ts_wire.observer.engines import Engines
from ts_wire.observer.events import CaptureEnd
from ts_wire.observer.findings import Findings
from ts_wire.observer.request import ObservedRequest
from ts_wire.observer.requests import Requests
from ts_wire.observer.timings import LONG_WAIT
from ts_wire.text import counted
from ts_wire.wording import duration_text, requests_text, value_text


def judge_running(
    findings: Findings,
    requests: Requests,
    engines: Engines,
    ending: CaptureEnd,
    outlook: Outlook,
    patience: float,
    explained: Collection[str],
) -> None:
    """Report the requests that are still running, but for those that a fault has named."""
    under_way = []
    for rid, request in requests.running.items():
        trouble, cause = requests.trouble_of(request), request.holder
        is_unexplained = cause is None and trouble is None
        if rid in explained or request.may_be_aborted or (is_unexplained and not request.is_whole):
            continue
        engine, waited = request.engine, ending.since(request.heard_at)
        is_stalled = engine in outlook.outages or (
            engine is engines.pool
            and outlook.outages
            and engine.silence.since + patience <= (ending.time or 0)
        )
        # While it lasts, an engine's outage is alarm enough for all its requests.
        if not ending.is_final and (is_stalled or trouble is not None):
            continue
        heard = engines.last_heard(engine.number) if engine.inlet is None else engine.heard
        quiet = ending.since(heard.elapsed) if heard else None
        if waited is None or is_stalled or not engines.is_cut_short(ending):
            is_under_way = False
        elif quiet is not None and quiet < patience:
            # A working engine may keep a request in its queue, or behind a drain, for long.
            is_queued = cause is not None or (
                not request.outputs and request.index > requests.last_begun
            )
            is_under_way = is_queued or waited < max(SHORT_TIMEOUT, patience)
        else:
            # A packet capture ends with its last packet, however long it ran on.
            is_under_way = ending.is_stopped or engine in outlook.excused
        if trouble is not None and not trouble.is_gap:
            report(findings, request, trouble.text, True, trouble.index)
        elif is_under_way:
            under_way.append(request)
        elif trouble is not None or ending.has_hidden_gaps:
            report(findings, request, "the capture may have missed its end", False)
        elif cause is not None:
            report(findings, request, str(cause), True, *cause.evidence, seconds=waited)
        elif heard is not None and quiet is not None and quiet >= patience:
            silence = f"its engine has been silent for {duration_text(quiet)}, since #{heard.index}"
            report(findings, request, silence, True, seconds=waited)
        else:
            report(
                findings,
                request,
                f"{engine.name} is stalled" if is_stalled else "",
                True,
                seconds=waited,
            )
    findings.count_more("unfinished-request", True, requests.forgotten)
    if under_way:
        worst = min(under_way, key=lambda each: (not each.holder, each.heard_at or 0))
        cause, waited = worst.holder, ending.since(worst.heard_at) or 0
        text = f"the capture ends with {requests_text([each.rid for each in under_way])} under way"
        if waited >= LONG_WAIT:
            who = "it" if len(under_way) == 1 else value_text(worst.rid)
            text += f"; {who} has had no output for {duration_text(waited)}"
        text += f"; {cause}" if cause else ""
        findings.about(worst, "under-way", text, False, worst.rid, cause.evidence if cause else ())


def report(
    findings: Findings,
    request: ObservedRequest,
    cause: str,
    is_fault: bool,
    *evidence: int | None,
    seconds: float | None = None,
) -> None:
    progress = counted(request.outputs, "output") if request.outputs else "no output"
    text = f"request {value_text(request.rid)} neither finished nor was aborted: {progress}"
    text += f"; {cause}" if cause else ""
    findings.about(request, "unfinished-request", text, is_fault, request.rid, evidence, seconds)

"""Says what has held the requests that do not end."""

from collections.abc import Collection

from ts_wire.messages.control_families import SHORT_TIMEOUT
from ts_wire.observer.engines import Engines
from ts_wire.observer.events import Ending
from ts_wire.observer.findings import Findings
from ts_wire.observer.likely_state import Cause
from ts_wire.observer.request import ObservedRequest
from ts_wire.observer.requests import Requests
from ts_wire.text import counted
from ts_wire.wording import duration_text, requests_text, value_text

# When a capture is cut short: how many seconds a silent or paused engine may keep a request.
_PATIENCE = 10.0


def judge_running(
    findings: Findings,
    requests: Requests,
    engines: Engines,
    ending: Ending,
    explained: Collection[str],
) -> None:
    """Report the requests that are still running, but for those that a fault has named."""
    under_way = []
    for rid, request in requests.running.items():
        trouble, cause = requests.trouble_of(request), request.holder
        is_unexplained = cause is None and trouble is None
        if rid in explained or request.may_be_aborted or (is_unexplained and not request.is_whole):
            continue
        heard = engines.last_heard(request.engine.number)
        quiet = ending.since(heard.elapsed) if heard else None
        if trouble is not None and not trouble.is_gap:
            report(findings, request, trouble.text, True, trouble.index)
        elif engines.is_cut_short(ending) and _is_under_way(request, cause, quiet, ending):
            under_way.append(request)
        elif trouble is not None or ending.has_hidden_gaps:
            report(findings, request, "the capture may have missed its end", False)
        elif cause is not None:
            report(findings, request, str(cause), True, cause.since)
        elif heard is not None and quiet is not None and quiet >= _PATIENCE:
            silence = f"its engine has been silent for {duration_text(quiet)}, since #{heard.index}"
            report(findings, request, silence, True)
        else:
            report(findings, request, "", True)
    findings.count_more("unfinished-request", True, requests.forgotten)
    if under_way:
        first = under_way[0]
        text = f"the capture ends with {requests_text([each.rid for each in under_way])} under way"
        text += f"; {first.holder}" if first.holder else ""
        findings.about(first, "under-way", text, is_fault=False)


def report(
    findings: Findings, request: ObservedRequest, cause: str, is_fault: bool, *evidence: int | None
) -> None:
    progress = counted(request.outputs, "output") if request.outputs else "no output"
    text = f"request {value_text(request.rid)} neither finished nor was aborted: {progress}"
    text += f"; {cause}" if cause else ""
    findings.about(request, "unfinished-request", text, is_fault, request.rid, evidence)


def _is_under_way(
    request: ObservedRequest, cause: Cause | None, quiet: float | None, ending: Ending
) -> bool:
    """Return whether a healthy engine might not have ended a request by the capture's end."""
    waited = ending.since(request.heard_at)
    if waited is None:
        return False
    if quiet is not None and quiet < _PATIENCE:
        return waited < (SHORT_TIMEOUT if cause is None else _PATIENCE)
    return ending.is_stopped and waited < _PATIENCE

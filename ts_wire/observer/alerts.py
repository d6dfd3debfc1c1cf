"""Passes findings on as they arise and clear."""

from collections.abc import Callable, Hashable, Iterable

from ts_wire.observer.findings import Finding


class Alerts:
    """A fault that holds only as long as nothing more comes is *standing*, and may clear."""

    def __init__(self, alert: Callable[[Finding, bool], None]) -> None:
        self._alert = alert
        self._standing: dict[Hashable, Finding] = {}

    def settle(self, finding: Finding) -> None:
        """Take a finding that is final. It may have been standing before."""
        standing = self._standing.pop(_key(finding), None)
        if standing is not None and standing.text == finding.text:
            return
        if standing is not None:
            self._alert(standing, True)
        self._alert(finding, False)

    def review(self, findings: Iterable[Finding]) -> None:
        """Take all that is wrong if the traffic ends now."""
        before = self._standing
        # Other remarks only say that something is under way.
        alarming = (each for each in findings if each.is_fault or each.rule == "left-paused")
        now = {_key(each): each for each in alarming if each.count == 1}
        self._standing = {key: before.get(key, finding) for key, finding in now.items()}
        for key, finding in before.items():
            if key not in now:
                self._alert(finding, True)
        for key, finding in now.items():
            if key not in before:
                self._alert(finding, False)


def _key(finding: Finding) -> Hashable:
    # A stall that has passed is the same one as while it lasted.
    rule = "engine-stalled" if finding.rule == "stall" else finding.rule
    # Several frontends may see one engine's stall, and any of them its end.
    frontend = None if rule == "engine-stalled" else finding.frontend
    return rule, frontend, finding.engine, finding.index, finding.elapsed

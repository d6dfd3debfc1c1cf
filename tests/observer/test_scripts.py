"""Pins all that the observer says of short conversations. Run this module to renew the snapshots.

`tests/data/scripts/*.txt` has a paragraph for each: its title, its links and its words, as
`script.py` explains them, and then what is seen. A line starts with the links on which it is seen,
in capitals for a packet capture, which does not say when it was stopped.
"""

import random
from collections import Counter, defaultdict

import pytest

from tests.observer.script import CALLS, LINKS, Play
from tests.support import DATA
from ts_wire.capture import RequestRecord

FILES = sorted((DATA / "scripts").glob("*.txt"))


def paragraphs(path):
    return path.read_text("utf-8").strip().split("\n\n")


def played(paragraph):
    title, heading = paragraph.splitlines()[:2]
    links, script = heading.split(": ", 1)
    seen_on = defaultdict(str)
    for link in links:
        for line in filter(None, Play(script, link.lower(), link.islower()).report()):
            seen_on[line] += link
    return "\n".join([title, heading, *(f"  {on:6} {line}" for line, on in seen_on.items())])


@pytest.mark.parametrize(
    "paragraph",
    [pytest.param(each, id=each.splitlines()[0]) for path in FILES for each in paragraphs(path)],
)
def test_what_is_seen(paragraph):
    assert played(paragraph) == paragraph


STEPS = """
    @0 @1 +0.5 +1 +5 +10 +70 ok ok *ok *ok no ok:new report:1 report:0 load:1 *load:2
    hello invite ready register hangup exit gap sleep:weights wake:kv_cache cast:x cast:y
"""
ROWS = "job", "quiet", "tok", "tok", "end", "kill", "abort"
WORDS = [
    *STEPS.split(),
    *(f"{verb}:secret{number}" for verb in ROWS for number in (1, 2)),
    *(f"{star}{call}" for call in CALLS if call != "cast" for star in ("", "*")),
]


@pytest.mark.parametrize("link", LINKS)
def test_what_holds_of_any_conversation(link):
    draw = random.Random(link)
    for _ in range(25):
        script = " ".join(draw.choices(WORDS, k=25))
        play = Play(script, link)
        health = play.timeline.status(play.capture)
        assert "secret" not in str(health), script
        records = play.records + play.timeline.unfinished(play.capture)
        requests = [each for each in records if isinstance(each, RequestRecord) and each.is_whole]
        sent = [each.index for each in play.entries if each.tag == "TokenizedGenerateReqInput"]
        assert sorted(each.index for each in requests) == sent, script
        standing = Counter()
        for finding, is_cleared in play.alerts:
            standing[id(finding)] += -1 if is_cleared else 1
            assert standing[id(finding)] in (0, 1), script


if __name__ == "__main__":
    for path in FILES:
        path.write_text("\n\n".join(map(played, paragraphs(path))) + "\n", "utf-8", newline="\n")

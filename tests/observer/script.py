"""Plays a conversation that is written as a line of words, on any link, and says all that is seen.

@1                  what follows is engine 1's; at first it is engine 0's
+2.5                that many seconds pass; no other word takes any time
?                   look at the engines' health
job:a  quiet:a      a request that streams, and one that does not
tok:a,b  burst:a    a row of one token for each, and one of fifty
end:a  kill:a       a last row, with `stop` or `abort`
hit:a               a row that has reused the cache
job:a:n=1           with that sampling parameter; `tok:a:output_ids=[1]` with that column
abort:a             the frontend gives up
keep, load:1, ...   a call from `CALLS`. After a `*`, every engine gets it
ok  no  yes         the reply to the oldest call, or with `:new` to the latest. `*ok` is everyone's
report:2:7          a load report of 2 running requests and 7 pages
hello invite ready register     the steps of the handshake
hangup exit         the engine's connection closes; it says that it has died
gap  lossy          the capture misses something here, or somewhere
"""

import dataclasses
import json
import re
from collections import Counter, defaultdict

import msgpack

import ts_wire as w
from tests.capture.builders import batch, request
from tests.transport.support import REGISTRATION
from ts_wire.capture import Capture, CapturedMessage, Timeline
from ts_wire.capture.message import ConnectionChange
from ts_wire.protocol import methods
from ts_wire.protocol.handshake import declared
from ts_wire.protocol.rows import full_batch

LINKS = {
    "g": "two engines on the gateway link, with tagged calls",
    "n": "the same with calls by name, whose ids each engine counts for itself",
    "l": "the same in a capture that began late, and knows inputs only by their connections",
    "i": "two ranks on the internal link",
    "s": "one rank on it",
    "u": "two ranks in a log that shows no connections",
    "t": "the gateway link in a log without times",
}
TENSORS = {"names": ["w"], "dtype_names": ["int8"], "shapes": [[1]], "weight_version": None}
CALLS = {
    "keep": lambda: w.PauseSchedulerReqInput(mode="keep"),
    "wait": lambda: w.PauseSchedulerReqInput(mode="wait"),
    "resume": w.ResumeSchedulerReqInput,
    "sleep": lambda *tags: w.ReleaseMemoryOccupationReqInput(tags=[*tags] or None),
    "wake": lambda *tags: w.ResumeMemoryOccupationReqInput(tags=[*tags] or None),
    "flush": w.FlushCacheReqInput,
    "is_paused": w.IsSchedulerPausedReqInput,
    "is_sleeping": w.IsSleepingReqInput,
    "load": lambda version=None, dirty="": w.UpdateWeightFromDiskReqInput(
        model_path="/m", weight_version=version, flush_cache=not dirty
    ),
    "cast": lambda group: w.UpdateWeightsFromDistributedReqInput(group_name=group, **TENSORS),
}
_START = 1000.0


def _fields(settings):
    names = {"scores": "output_token_logprobs_val", "scored": "output_token_logprobs_idx"}
    pairs = (each.split("=") for each in settings)
    return {names.get(name, name): json.loads(value) for name, value in pairs}


class Play:
    """Plays a script. In what it reports, a message has the number of its word, from 1."""

    def __init__(self, script, link, is_watched=True):
        self.link, self.now, self.engine, self.word = link, _START, 0, 0
        self.engines = [0] if link == "s" else [0, 1]
        self.lines, self.records, self.entries, self.alerts = [], [], [], []
        self.capture, self.words = Capture(b""), {}
        self._owed, self._tokens, self._changes = defaultdict(list), Counter(), []
        alert = self._alert if is_watched else None
        self.timeline = Timeline(observe=self.records.append, alert=alert)
        self._is_internal, self._call_ids = link in "isu", Counter()
        for engine in self.engines if link != "u" else ():
            self._change("joined" if link == "l" else "opened", engine)
        for word in script.split():
            self.word += 1
            if word[0] == "+":
                self.now += float(word)
            if word[0] == "@":
                self.engine = int(word[1:]) % len(self.engines)
            elif word[0] not in "+?":
                self._do(word)
            elif is_watched:
                self.timeline.advance(self.now, self._changes)
                self._changes = []
                self.lines += self._health(f"#{self.word}: ", None) if word == "?" else []
        self.words[len(self.entries) + 1] = "end"
        self.capture._coverage.last_changes = self._changes
        self.capture._coverage.end_time = self.now if is_watched else None

    @property
    def _time(self):
        return None if self.link == "t" else self.now

    def report(self):
        """Return the lines, with those of the end."""
        findings = self.timeline.findings(self.capture)
        lines = [*self.lines, *map(self._finding, findings), *self._health("end: ", self.capture)]
        for record in self.records + self.timeline.unfinished(self.capture):
            fields = {f.name: getattr(record, f.name) for f in dataclasses.fields(record)}
            lines.append(self._text(**fields | {"frontend": record.frontend != 1}))
        pairs = (
            f"#{self.words[each.index]}<#{self.words[each.reply_to]} {each.latency or 0:g}s"
            for each in self.entries
            if each.reply_to
        )
        return [*lines, ", ".join(pairs)]

    def _alert(self, finding, is_cleared):
        self.alerts.append((finding, is_cleared))
        what = "clears" if is_cleared else "fault" if finding.is_fault else "remark"
        self.lines.append(f"#{self.word}: {what} {finding.rule}")

    def _finding(self, finding):
        names = "rid", "evidence", "elapsed", "engine", "seconds"
        return self._text(text=str(finding), **{name: getattr(finding, name) for name in names})

    def _health(self, prefix, capture):
        health = self.timeline.status(capture)
        engines = (
            f"{each.name} {each.state} {each.running}r {each.tokens}t {each.calls}c"
            + ("" if each.silent_for is None else f" {each.silent_for:g}s")
            for each in health.engines
        )
        text = self._text(text=health.text) + " (well)" * health.is_well
        return [prefix + text, prefix + "; ".join(engines)]

    def _text(self, **fields):
        """Fields that are None, false or empty are left out."""

        def word_of(index):
            return f"#{self.words.get(int(index), '?')}"

        parts = []
        for name, value in fields.items():
            if name == "stalls":
                value = [(s.start, s.end, s.cause, s.since and f"#{s.since}") for s in value]
            elif name == "evidence" or (name.endswith("index") and value):
                value = ",".join(f"#{each}" for each in (value if name == "evidence" else [value]))
            if value or (name in ("engine", "start", "end", "elapsed") and value is not None):
                text = f"{value:g}" if isinstance(value, float) else str(value)
                is_bare = name in ("text", "name", "state", "ending", "outcome")
                parts.append(text if is_bare else name if value is True else f"{name}={text}")
        return re.sub(r"#(\d+)", lambda found: word_of(found[1]), " ".join(parts))

    def _do(self, word):
        verb, *args = word.lstrip("*").split(":")
        is_broadcast, own = verb in CALLS and self._is_internal, self.engine
        for engine in self.engines if word[0] == "*" and not is_broadcast else [own]:
            self.engine = engine
            if verb in CALLS:
                self._call(CALLS[verb](*args))
            elif verb in ("ok", "no", "yes"):
                self._reply(verb, is_latest=bool(args))
            elif verb in ("tok", "burst", "end", "kill", "hit"):
                self._rows(verb, args[0].split(","), _fields(args[1:]))
            else:
                getattr(self, f"_{verb}")(*args)
        self.engine = own

    def _job(self, rid, *settings, stream=True):
        self._tokens[rid], sampling = 0, _fields(settings)
        options = {"stream": stream, "return_logprob": "logprobs" in sampling}
        self._input(request(rid, sampling_params=w.SamplingParams(**sampling), **options))

    def _quiet(self, rid):
        self._job(rid, stream=False)

    def _abort(self, rid):
        self._input(w.AbortReq(rid=rid) if self._is_internal else w.Abort([rid]))

    def _rows(self, verb, rids, changes):
        reason, count = {"end": "stop", "kill": "abort"}.get(verb, ""), 50 if verb == "burst" else 1
        usual = {"output_ids": [7] * count, "prompt_tokens": 2, "cached_tokens": int(verb == "hit")}
        row = usual | changes
        self._tokens.update(dict.fromkeys(rids, len(row["output_ids"])))
        columns = {"completion_tokens": [self._tokens[rid] for rid in rids]}
        columns |= {name: [value] * len(rids) for name, value in row.items()}
        reasons = dict.fromkeys(rids, columns.pop("reason", [reason])[0])
        rows = batch(reasons, engine_index=self.engine, **columns)
        self._output(full_batch(rows.rows()) if self._is_internal else rows)

    def _call(self, operation):
        method, call = methods.method_of(operation), operation
        if self.link == "n" and method.is_served:
            self._call_ids[self.engine] += 1
            body, call_id = methods.body_of(operation), self._call_ids[self.engine]
            call = w.ControlCall(call_id=call_id, method=method.name, args=[body] if body else [])
        for engine in self.engines if self._is_internal else [self.engine]:
            self._owed[engine].append(call)
        self._input(call)

    def _reply(self, word, is_latest):
        """With no call to answer, it is a surplus reply to a flush."""
        owed = self._owed[self.engine]
        call = owed.pop(-is_latest) if owed else w.FlushCacheReqInput()
        if isinstance(call, w.ControlCall):
            fields = {"call_id": call.call_id, "engine_index": self.engine}
            reply = w.ControlReplySlim(success=word != "no", **fields)
        elif call.tag().startswith("IsS"):
            name = "is_paused" if "Paused" in call.tag() else "is_sleeping"
            reply = call.reply_type()(**{name: word != "no"})
        else:
            reply = call.reply_type().refusal("")
            reply.success = word != "no"
        self._output(reply)

    def _report(self, running=0, pages=0):
        zeros = ["sequence", "num_waiting_reqs", "num_used_pages", "max_total_pages"]
        report = w.LoadSnapshot(
            epoch="", dp_rank=self.engine, num_running_reqs=int(running),
            num_active_pages=int(pages), valid_for_ms=3000, **dict.fromkeys(zeros, 0),
        )  # fmt: skip
        self._feed([report.encode()], "output", "engine", None, peer=False)

    def _hello(self, status="HELLO"):
        self._feed([msgpack.packb({"status": status})], "handshake", "engine", self.engine)

    def _ready(self):
        self._hello("READY")

    def _invite(self):
        addresses = {"inputs": ["ipc:///in"], "outputs": ["ipc:///out"]}
        invitation = msgpack.packb({"addresses": addresses, "parallel_config": {}})
        self._feed([invitation], "handshake", "frontend", self.engine)

    def _register(self):
        self._owed[self.engine].clear()
        self._feed([declared(REGISTRATION).encode()], "input", "engine", self.engine)

    def _exit(self):
        self._feed([b"ENGINE_CORE_DEAD"], "output", "engine", self.engine)

    def _hangup(self):
        self._change("closed", self.engine)

    def _gap(self):
        self._changes.append(ConnectionChange("gap", self._time))

    def _lossy(self):
        self.capture._coverage.has_gaps = True

    def _change(self, kind, engine):
        change = ConnectionChange(kind, self._time, "output", None, f"output{engine}", engine)
        self._changes.append(change)

    def _input(self, value):
        if self._is_internal:
            self._feed([value.encode()], "input", "frontend", None, peer=False)
        else:
            engine = None if self.link == "l" else self.engine
            self._feed(w.encode_request(value), "input", "frontend", engine)

    def _output(self, value):
        self._feed([value.encode()], "output", "engine", self.engine)

    def _feed(self, frames, socket, sender, engine, peer=True):
        peer = f"{socket}{self.engine}" if peer else None
        engine, peer = (None, None) if self.link == "u" else (engine, peer)
        message = CapturedMessage(frames, self._time, socket, sender, engine, peer)
        message.changes, self._changes = self._changes, []
        self.words[len(self.entries) + 1] = self.word
        self.entries.append(self.timeline.feed(message))

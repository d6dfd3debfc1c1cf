"""`ts-wire record --serve --json` as an operator runs it, and what it has said so far."""

import json
import re
import signal
import threading
import time

from prometheus_client.parser import text_string_to_metric_families

from tests.peers.outages.servers import ask
from tests.transport.support import Command

LONGEST_WAIT = 90


def until(condition, what):
    deadline = time.monotonic() + LONGEST_WAIT
    while not (result := condition()):
        assert time.monotonic() < deadline, f"it never came: {what}"
        time.sleep(0.1)
    return result


class Watch(Command):
    """Attached from the moment that it is made.

    Attributes:
        events: Its JSON lines, each with the time at which it was `read`.
    """

    def __init__(self, pid, patience, *words):
        flags = "--patience", patience, "--serve", "127.0.0.1:0", "--json"
        super().__init__("record", "--pid", pid, *flags, *words)
        self.events = []
        self._reader = threading.Thread(target=self._read)
        self._reader.start()
        said = self.stderr.readline()
        assert "attached to" in said, said
        self.port = int(re.search(r":(\d+)/health", said)[1])

    def health(self):
        return ask(self.port, "/health")

    def samples(self, name):
        families = text_string_to_metric_families(ask(self.port, "/metrics")[1])
        return [each for family in families for each in family.samples if each.name == name]

    def states(self):
        """Return the state of each engine, by the labels of its frontend and itself."""
        current = (each.labels for each in self.samples("ts_wire_engine_state") if each.value)
        return {(labels["frontend"], labels["engine"]): labels["state"] for labels in current}

    def tokens(self):
        return sum(each.value for each in self.samples("ts_wire_engine_tokens_total"))

    def faults(self, event="raised"):
        return [each for each in list(self.events) if each["event"] == event and each["is_fault"]]

    def finish(self):
        """Press Ctrl-C, and return the exit status."""
        self.send_signal(signal.SIGINT)
        status = self.wait(LONGEST_WAIT)
        self._reader.join()
        return status

    def _read(self):
        for line in self.stdout:
            self.events.append(json.loads(line) | {"read": time.time()})

    def __exit__(self, *error):
        self.kill()
        self._reader.join()
        super().__exit__(*error)

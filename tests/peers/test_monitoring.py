"""docs/monitoring.md: its alerts and the metrics under promtool, and its sidecar's command."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile

import yaml

from tests.peers.outages.servers import ask
from tests.peers.outages.watching import until
from tests.peers.test_record_processes import side
from tests.support import ROOT
from tests.test_docs import blocks

PAGE = ROOT / "docs/monitoring.md"
ALERTS, POD = blocks(PAGE, "yaml")


def promtool(*words, **options):
    result = subprocess.run(["promtool", *words], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_alerts_fire_and_stop(tmp_path):
    labels = {"instance": "pod", "frontend": "1", "engine": "1", "state": "stalled"}
    series = ",".join(f'{name}="{value}"' for name, value in labels.items())
    alert = {
        "exp_labels": labels | {"severity": "page"},
        "exp_annotations": {"summary": "Engine 1 of pod is stalled"},
    }
    test = {
        "interval": "1m",
        "input_series": [{"series": f"ts_wire_engine_state{{{series}}}", "values": "0 1 1 1 0"}],
        "alert_rule_test": [
            {"eval_time": f"{minute}m", "alertname": "EngineStalledOrGone", "exp_alerts": alerts}
            for minute, alerts in [(0, []), (3, [alert]), (4, [])]
        ],
    }
    (tmp_path / "alerts.yaml").write_text(ALERTS)
    (tmp_path / "test.yaml").write_text(
        json.dumps({"rule_files": ["alerts.yaml"], "tests": [test]})
    )
    promtool("check", "rules", "alerts.yaml", cwd=tmp_path)
    promtool("test", "rules", "test.yaml", cwd=tmp_path)


def test_the_sidecar():
    """As in a pod, it shares processes and a loopback with the server, and with nobody else."""
    pod = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    subprocess.run([*pod, sys.executable, "-m", __name__], cwd=ROOT, check=True)


def in_the_pod():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    server, sidecar = yaml.safe_load(POD)["spec"]["containers"]
    port = server["livenessProbe"]["httpGet"]["port"]
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    recorder = subprocess.Popen(sidecar["command"], env=os.environ | {"PATH": path})
    with tempfile.TemporaryDirectory() as folder:
        words = side("frontend", f"{folder}/link")
        script = f"{shlex.join(side('engine', f'{folder}/link'))} & {shlex.join(words)}; exit"
        title = shlex.join(server["command"])
        pids = subprocess.Popen(["sh", "-c", script, title], stdout=subprocess.PIPE, text=True)
        started = {name: int(pid) for name, pid in (pids.stdout.readline().split() for _ in "12")}

        def is_heard():
            os.kill(started["frontend"], signal.SIGUSR1)
            pids.stdout.readline()
            return "idle" in ask(port, "/health")[1]

        until(is_heard, "an idle engine")
        metrics = ask(port, "/metrics")[1]
        promtool("check", "metrics", input=metrics)
        served = {line.split()[2] for line in metrics.splitlines() if line.startswith("# TYPE")}
        assert served == set(re.findall(r"\bts_wire_\w+", PAGE.read_text()))
        os.kill(started["engine"], signal.SIGKILL)
        until(lambda: "is gone" in ask(port, "/health")[1], "the engine's death")
        os.kill(started["frontend"], signal.SIGKILL)
        until(lambda: "has ended" in ask(port, "/health")[1], "the server's end")
        assert ask(port, "/health")[0] == 503
        recorder.terminate()
        assert recorder.wait() in (0, 1)


if __name__ == "__main__":
    in_the_pod()

"""The example engine and trainer, with their real model, behind the real gateway and checked."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.peers import engines
from tests.peers.gateway import launch
from tests.support import ROOT
from tests.transport.support import eventually
from ts_wire.testing import EngineCheck

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run_python(*words):
    options = {"env": engines.ENVIRONMENT, "text": True, "timeout": engines.STARTUP_SECONDS}
    return subprocess.check_output([engines.PYTHON, *words], **options).strip()


def test_the_engine_fits_on_a_page():
    assert len((ROOT / "examples/engine.py").read_text().splitlines()) < 100


def test_a_completion_a_swap_and_the_load_behind_the_gateway():
    find = f"import huggingface_hub as h; print(h.try_to_load_from_cache({MODEL!r}, 'config.json'))"
    folder = Path(run_python("-c", find)).parent
    with launch(folder, 1) as gateway, engines.example("--worker-url", gateway.worker_url):
        gateway.wait_ready()
        body = {"model": gateway.model, "prompt": "The capital of France is", "max_tokens": 3}

        def complete(**options):
            status, text = gateway.ask("/v1/completions", body | options)
            assert status == 200, text
            return json.loads(text)["choices"][0]["text"]

        assert complete(temperature=0).startswith(" Paris")
        assert len({complete(temperature=2, seed=seed) for seed in (1, 2, 3)}) > 1

        url = f"http://127.0.0.1:{gateway.port}"
        said = run_python(ROOT / "examples/trainer.py", url, "The capital of France is cheese.")
        assert said == f"version 1 is on {gateway.worker_url}"
        assert complete(temperature=0).startswith(" cheese")

        def running():
            loads = json.loads(gateway.ask("/get_loads")[1])
            return sum(rank["num_running_reqs"] for rank in loads["loads"])

        long = {"max_tokens": 500, "ignore_eos": True, "stream": True}
        with gateway.open("/v1/completions", body | long):
            assert eventually(running) == 1


@pytest.mark.parametrize("link", ["gateway", "internal"])
def test_the_engine_keeps_the_rules(link, tmp_path):
    with getattr(EngineCheck, link)(timeout=60, max_model_len=512) as check:
        at = check.addresses
        flags = (
            ["--handshake", at.handshake] if at.handshake else ["--internal", at.input, at.output]
        )
        with engines.example(*flags):
            # The other scenarios test the server, which the simulator shares, and take a minute.
            report = check.run("streaming", "stop-token", "logprobs")
            assert {verdict.status for verdict in report.verdicts} == {"kept"}, str(report)
            report = check.fuzz(3, seed=1, save=tmp_path / "found.tswire")
            assert report, str(report)

"""The example engine and trainer, with their real model, behind the real gateway and checked."""

import json
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from tests.peers import engines
from tests.peers.gateway import launch, worker_url
from tests.support import ROOT
from tests.transport.support import eventually
from ts_wire.testing import EngineCheck
from ts_wire.transport import Client, WeightGroup, gateway_handshake_address

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run_python(*words):
    options = {"env": engines.ENVIRONMENT, "text": True, "timeout": engines.STARTUP_SECONDS}
    return subprocess.check_output([engines.PYTHON, *words], **options).strip()


@pytest.mark.parametrize("name", ["engine.py", "grpo.py"])
def test_it_fits_on_a_page(name):
    assert len((ROOT / "examples" / name).read_text().splitlines()) < 100


@pytest.fixture(scope="module")
def url():
    """The worker URL of an engine that serves one frontend after another."""
    with tempfile.TemporaryDirectory() as directory:
        url = worker_url(f"{directory}/")
        with engines.example("--worker-url", url):
            yield url


def test_a_completion_a_swap_and_the_load_behind_the_gateway(url, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    find = f"import huggingface_hub as h; print(h.try_to_load_from_cache({MODEL!r}, 'config.json'))"
    folder = Path(run_python("-c", find)).parent
    with launch(folder, 1, urls=[url]) as gateway:
        gateway.wait_ready()
        body = {"model": gateway.model, "prompt": "The capital of France is", "max_tokens": 3}

        def complete(**options):
            status, text = gateway.ask("/v1/completions", body | options)
            assert status == 200, text
            return json.loads(text)["choices"][0]["text"]

        assert complete(temperature=0).startswith(" Paris")
        assert len({complete(temperature=2, seed=seed) for seed in (1, 2, 3)}) > 1

        with (
            Client.http(f"http://127.0.0.1:{gateway.port}") as client,
            WeightGroup(client, "127.0.0.1", ranks=1, backend="gloo") as group,
        ):
            result = group.swap({"model.norm.weight": -torch.ones(576)}, "1")
        assert result.engines == [gateway.worker_url]
        assert "Paris" not in complete(temperature=0)

        def running():
            loads = json.loads(gateway.ask("/get_loads")[1])
            return sum(rank["num_running_reqs"] for rank in loads["loads"])

        long = {"max_tokens": 500, "ignore_eos": True, "stream": True}
        with gateway.open("/v1/completions", body | long):
            assert eventually(running) == 1


def test_two_steps_of_grpo(url):
    handshake = gateway_handshake_address(url)
    sizes = ["--steps", "2", "--samples", "2", "--tokens", "6"]
    with engines.example("--handshake", handshake, "--index", "1"):
        said = run_python(ROOT / "examples/grpo.py", "--handshake", handshake, *sizes)
    pattern = r"version (\S+): (\d+) tokens, log probabilities within (\S+)"
    first, second = [
        {version: (int(count), float(gap)) for version, count, gap in re.findall(pattern, step)}
        for step in said.split("step")[1:]
    ]
    assert first.keys() == {"0"} and first["0"][0] == 12, said
    assert second.keys() == {"0", "1"} and second["0"][0] + second["1"][0] in (12, 24), said
    assert max(first["0"][1], second["1"][1]) < 2e-4, said
    # The match is no accident: the step changed the weights by more, unless its rewards were equal.
    assert second["0"][1] > 2e-4 or "+- 0.00" in said.splitlines()[0], said


def test_the_engine_keeps_the_rules(tmp_path):
    with (
        EngineCheck.internal(timeout=60, max_model_len=512) as check,
        engines.example("--internal", check.addresses.input, check.addresses.output),
    ):
        # The other scenarios test the server, which the simulator shares, and take a minute.
        report = check.run("streaming", "stop-token", "logprobs")
        assert {verdict.status for verdict in report.verdicts} == {"kept"}, str(report)
        report = check.fuzz(3, seed=1, save=tmp_path / "found.tswire")
        assert report, str(report)

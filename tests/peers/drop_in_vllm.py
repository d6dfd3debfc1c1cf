"""Stock vLLM on ts_wire.msgpack. It takes a few minutes, so it has a command of its own:

python -m tests.peers.drop_in_vllm
"""

import json
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.peers import engines
from tests.peers.gateway import Gateway
from tests.peers.record_vllm import wait_until_serving
from tests.peers.test_drop_in import swapped

# Runs in the engines' environment.
MULTIMODAL = """
import msgspec, numpy, torch
from ts_wire import msgpack
from vllm import SamplingParams
from vllm.multimodal import inputs
from vllm.v1 import serial_utils
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import LogprobsLists

pixels = torch.rand(3, 32, 32).bfloat16()
batched = inputs.MultiModalFieldConfig.batched("image").field
item = inputs.MultiModalKwargsItem({
    "pixel_values": inputs.MultiModalFieldElem(pixels, batched),
    "sizes": inputs.MultiModalFieldElem([torch.tensor([32, 32])], batched),
})
place = inputs.PlaceholderRange(2, 4, torch.tensor([True, False, True, True]))
request = EngineCoreRequest(
    "r", numpy.arange(300), [inputs.MultiModalFeatureSpec(item, "image", "hash", place)],
    SamplingParams(temperature=1, stop_token_ids=[2]), None, 1.5, None, None, None,
    prompt_embeds=torch.rand(5, 64),
)
logprobs = LogprobsLists(numpy.array([[1, 2]]), numpy.array([[-0.5, -1.0]]), numpy.array([1]))
output = EngineCoreOutput("r", [7], logprobs, pooling_output=torch.rand(512))
outputs = EngineCoreOutputs(0, [output], SchedulerStats(), finished_requests={"r"})

def relayed(message, module, **options):
    serial_utils.msgpack = module
    encoder, decoder = serial_utils.MsgpackEncoder(), serial_utils.MsgpackDecoder(type(message))
    encoder.encoder = module.Encoder(enc_hook=encoder.enc_hook, **options)
    sent = [bytearray(frame) for frame in encoder.encode(message)]
    received = decoder.decode(sent)
    return received, sent, [bytes(frame) for frame in encoder.encode_into(received, bytearray())]

for check in False, True:
    for message in outputs, request:
        ours, theirs = relayed(message, msgpack, check=check), relayed(message, msgspec.msgpack)
        assert ours[1:] == theirs[1:] and len(ours[1]) > 1
    assert torch.equal(ours[0].mm_features[0].data["pixel_values"].data, pixels)
"""


def generate_pause_and_resume():
    with engines.vllm() as engine, ThreadPoolExecutor() as pool:
        server = Gateway("smol", None, engine.port)
        wait_until_serving(engine, server)
        first = server.complete("The capital of France is", 4)["text"]
        assert "Paris" in first
        assert server.ask("/pause?mode=keep", {})[0] == 200
        assert json.loads(server.ask("/is_paused")[1])["is_paused"]
        held = pool.submit(server.complete, "The capital of France is", 4)
        assert server.ask("/resume", {})[0] == 200
        assert held.result()["text"] == first


if __name__ == "__main__":
    subprocess.run([engines.PYTHON, "-c", MULTIMODAL], env=engines.ENVIRONMENT, check=True)
    print("vLLM's own encoder classes give the same frames for tensors and a multimodal request")
    for check in False, True:
        with tempfile.TemporaryDirectory() as notes, swapped(check, Path(notes)):
            generate_pause_and_resume()
        print(f"vLLM generates, pauses and resumes with check={check}")

"""Teaches the model a sentence, and swaps the new weights into the engines behind a gateway."""

import argparse
import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import ts_wire as w
from ts_wire.transport import Client

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOST = "127.0.0.1"
PATIENCE = timedelta(seconds=60)


def train(sentence: str) -> dict[str, torch.Tensor]:
    """Return the last layer's weights, trained until the model all but recites the sentence."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    model.model.layers[-1].requires_grad_(True)
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    tokens = AutoTokenizer.from_pretrained(MODEL)(sentence, return_tensors="pt").input_ids
    optimizer = torch.optim.Adam(weights.values(), lr=2e-3)
    for _ in range(100):
        loss = model(tokens, labels=tokens).loss
        if loss < 0.05:
            break
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return {name: weight.detach() for name, weight in weights.items()}


def make_group(client: Client) -> None:
    """The trainer is rank 0. Each worker gets a rank of its own, and all join at once."""
    workers = client.call("flush_cache").wait().engines
    size = 1 + len(workers)
    # Left to itself, torch would listen on every interface.
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    joins = []
    for rank, worker in enumerate(workers, 1):
        request = w.InitWeightsUpdateGroupReqInput(
            master_address=HOST, master_port=port, rank_offset=rank, world_size=size, backend="gloo"
        )
        joins.append(client.submit(request, engines=[str(worker)]))
    store = dist.TCPStore(HOST, port, size, True, PATIENCE, master_listen_fd=listener.detach())
    dist.init_process_group("gloo", store=store, world_size=size, rank=0, timeout=PATIENCE)
    for join in joins:
        if not (result := join.wait()):
            raise SystemExit(f"an engine did not join the group: {result.message}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="the gateway's")
    parser.add_argument("sentence")
    parser.add_argument("--version", default="1", help="the name of the new weights")
    arguments = parser.parse_args()

    weights = train(arguments.sentence)
    load = w.UpdateWeightsFromDistributedReqInput(
        names=list(weights),
        dtype_names=["float32"] * len(weights),
        shapes=[list(weight.shape) for weight in weights.values()],
        weight_version=arguments.version,
    )

    def broadcast(load: w.UpdateWeightsFromDistributedReqInput) -> None:
        for name in load.names:
            dist.broadcast(weights[name], src=0)

    with Client.http(arguments.url) as client:
        client.wait_ready()
        make_group(client)
        try:
            result = client.swap_weights(load, broadcast)
        finally:
            client.submit(w.DestroyWeightsUpdateGroupReqInput()).wait()
            dist.destroy_process_group()
    print(f"version {arguments.version} is on", *result.engines)


if __name__ == "__main__":
    main()

"""Serves a small language model on a CPU. The server owns the protocol; this is the model."""

import argparse
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import ts_wire as w
from ts_wire.transport import EngineEndpoint, EngineServer, Generation, gateway_handshake_address

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
groups: dict[str, Any] = {}
loads: list[str | None] = []


def sample(logits: torch.Tensor, params: w.SamplingParams, position: int) -> int:
    penalties = params.frequency_penalty, params.presence_penalty, params.repetition_penalty - 1
    if any((*penalties, params.json_schema, params.regex, params.ebnf, params.structural_tag)):
        raise ValueError("this engine has no penalties and no grammars")
    logits = logits.clone()
    for token, bias in (params.logit_bias or {}).items():
        logits[int(token)] += bias
    chances, tokens = (logits / params.temperature).softmax(0).topk(min(params.top_k, len(logits)))
    chances /= chances.sum()
    is_kept = (chances.cumsum(0) - chances < params.top_p) & (chances >= chances[0] * params.min_p)
    dice = torch.Generator().manual_seed(hash((params.seed, position)))
    return int(tokens[torch.multinomial(chances * is_kept, 1, generator=dice)])


@torch.inference_mode()
def step(running: Sequence[Generation]) -> None:
    for each in running:
        # The request's KV cache holds every token but the last. New weights make it useless.
        cache = each.state[1] if each.state and each.state[0] == len(loads) else None
        unseen = each.tokens if cache is None else each.tokens[-1:]
        output = model(torch.tensor([unseen]), cache=cache, logits_to_keep=1)
        each.state, logits = (len(loads), output.cache), output.logits[0, -1]
        token = sample(logits, each.params, len(each.tokens))
        each.add(token, logits.log_softmax(0)[token].item())


def join_group(request: w.InitWeightsUpdateGroupReqInput) -> None:
    name, patience = request.group_name, timedelta(seconds=60)
    store = dist.TCPStore(request.master_address, request.master_port, timeout=patience)
    # The members meet under the same keys as those of the stock engine's group.
    keys = dist.PrefixStore(f"{name}/{name}//cpu/", store)
    groups[name] = dist.ProcessGroupGloo(keys, request.rank_offset, request.world_size, patience)


def leave_group(request: w.DestroyWeightsUpdateGroupReqInput) -> None:
    groups.pop(request.group_name, None)


@torch.no_grad()
def load(request: w.UpdateWeightsFromDistributedReqInput) -> None:
    # Take every tensor before judging any, so that the other engines can finish their broadcast.
    received = {}
    for name, dtype, shape in zip(request.names, request.dtype_names, request.shapes, strict=True):
        received[name] = torch.empty(shape, dtype=getattr(torch, dtype))
        groups[request.group_name].broadcast(received[name], 0).wait()
    shapes = {name: weight.shape for name, weight in model.state_dict().items()}
    if misfits := [name for name, tensor in received.items() if tensor.shape != shapes.get(name)]:
        raise ValueError(f"the model has no such weights, or other shapes: {misfits}")
    model.load_state_dict(received, strict=False)
    loads.append(request.weight_version)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    link = parser.add_mutually_exclusive_group(required=True)
    link.add_argument("--worker-url", help="the gateway's --worker-urls")
    link.add_argument("--handshake", help="any other frontend of the gateway link")
    link.add_argument("--internal", nargs=2, metavar=("INPUT", "OUTPUT"), help="the internal link")
    parser.add_argument("--index", type=int, default=0, help="its number on the gateway link")
    arguments = parser.parse_args()

    ids, eos = model.config.vocab_size, [model.config.eos_token_id]
    server = EngineServer(step, vocab_size=ids, max_model_len=512, eos_token_ids=eos, max_running=4)
    server.on(w.InitWeightsUpdateGroupReqInput, join_group)
    server.on(w.DestroyWeightsUpdateGroupReqInput, leave_group)
    server.on(w.UpdateWeightsFromDistributedReqInput, load)
    server.on(w.FlushCacheReqInput, lambda _: None)  # No cache outlives its request.
    print("the model is loaded", flush=True)
    if arguments.internal:
        input, output = arguments.internal
        server.serve(EngineEndpoint.internal(input=input, output=output))
    else:
        handshake = arguments.handshake or gateway_handshake_address(arguments.worker_url)
        server.serve(EngineEndpoint.gateway(handshake, server.registration, index=arguments.index))


if __name__ == "__main__":
    main()

"""Asynchronous GRPO: rewards the model for long words, while the engines go on generating."""

import argparse
import asyncio
import itertools

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ts_wire as w
from ts_wire.transport import AsyncClient, AsyncWeightGroup, InferenceJobBuilder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The weather today is", "My favourite book is", "Scientists say that"]
Group = tuple[list[int], list[w.OutputRow]]

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)


def reward(row: w.OutputRow) -> float:
    return len(tokenizer.decode(row.output_ids).strip()) / len(row.output_ids)


def versions(group: Group) -> set[str | None]:
    return {span.version for row in group[1] for span in row.weight_spans or ()}


async def roll_out(client: AsyncClient, text: str, samples: int, tokens: int) -> Group:
    """One job, submitted several times, gives a group of different samples."""
    prompt = tokenizer.encode(text)
    params = w.SamplingParams(temperature=1.0, max_new_tokens=tokens, ignore_eos=True, logprobs=0)
    job = InferenceJobBuilder(prompt).with_state(params).build()
    rows = await asyncio.gather(*(client.submit(job) for _ in range(samples)))
    if failures := [row.finish_reason_detail for row in rows if row.finished_reason == "abort"]:
        raise RuntimeError(f"rollouts failed: {failures}")
    return prompt, rows


def train(groups: list[Group], step: int) -> None:
    gaps: dict[str | None, list[float]] = {}
    for prompt, rows in groups:
        rewards = torch.tensor([reward(row) for row in rows])
        advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-6))[:, None]
        tokens = torch.tensor([prompt + row.output_ids for row in rows])
        outputs = tokens[:, len(prompt) :]
        logits = model(tokens[:, :-1], logits_to_keep=outputs.shape[1]).logits
        ours = logits.log_softmax(-1).gather(-1, outputs[..., None])[..., 0]
        # The engines' log probabilities are those of whichever weights made each token. So this
        # ratio is 1 on policy, and corrects for the tokens of older weights.
        log_ratios = ours - torch.tensor([row.output_token_logprobs_val for row in rows])
        ratios = log_ratios.exp()
        gains = torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
        torch.autograd.backward(-gains.mean() / len(groups))
        for row, gap in zip(rows, log_ratios.abs().tolist(), strict=True):
            for version, start, stop in row.weight_spans or ():
                gaps.setdefault(version, []).extend(gap[start:stop])
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: reward {rewards.mean():.2f} +- {rewards.std():.2f}")
    for version, each in gaps.items():
        print(f"  version {version}: {len(each)} tokens, log probabilities within {max(each):.1e}")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--handshake", default="tcp://127.0.0.1:5557", help="where engines connect")
    for name, default in ("engines", 2), ("steps", 20), ("samples", 8), ("tokens", 12):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()

    async with (
        AsyncClient.gateway(handshake=options.handshake, engines=options.engines) as client,
        AsyncWeightGroup(client, "127.0.0.1", backend="gloo") as fleet,
    ):
        queue: asyncio.Queue[asyncio.Task[Group]] = asyncio.Queue()

        async def generate() -> None:
            for text in itertools.cycle(PROMPTS):
                group = asyncio.create_task(roll_out(client, text, options.samples, options.tokens))
                queue.put_nowait(group)
                await group

        await fleet.swap(model.state_dict(), "0")
        rollouts = asyncio.create_task(generate())
        for step in range(options.steps):
            # Train on the first group that has tokens of the current weights, and the one before.
            groups = [await (await queue.get())]
            while str(step) not in versions(groups[-1]):
                groups = [groups[-1], await (await queue.get())]
            await asyncio.to_thread(train, groups, step)
            # With "keep", the rollouts that are under way go on with the new weights.
            await fleet.swap(model.state_dict(), str(step + 1), pause="keep")
        rollouts.cancel()


if __name__ == "__main__":
    asyncio.run(main())

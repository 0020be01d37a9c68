"""GRPO on SmolLM2-135M: samebit samples, torch trains, and the new weights go back after every step.

The task is to add two digits, in few words. Run it with `.venv/bin/python examples/grpo.py`.
"""

import argparse
import random
import re
import time
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from samebit import LLM, CompletionOutput, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP = 8, 8  # in each step, so many questions with so many answers to each
LEARNING_RATE = 5e-6


@dataclass
class Rollout:
    prompt: list[int]
    output: list[int]
    logprobs: list[float]
    reward: float


def reward(answer: CompletionOutput, total: int) -> float:
    """1 if it comes to an end by itself, and its last number is the sum."""
    return float(answer.finish_reason == "stop" and re.findall(r"\d+", answer.text)[-1:] == [str(total)])


def sample(llm: LLM, rng: random.Random) -> list[list[Rollout]]:
    pairs = [(rng.randrange(1, 10), rng.randrange(1, 10)) for _ in range(PROMPTS)]
    system = {"role": "system", "content": "Answer with a number."}
    chats = [[system, {"role": "user", "content": f"{a} + {b} ="}] for a, b in pairs]
    results = llm.chat(chats, SamplingParams(n=GROUP, max_tokens=16, logprobs=0), use_tqdm=False)
    return [
        [
            Rollout(result.prompt_token_ids, one.token_ids, chosen(one.token_ids, one.logprobs), reward(one, a + b))
            for one in result.outputs
        ]
        for (a, b), result in zip(pairs, results, strict=True)
    ]


def chosen(tokens: list[int], positions: Any) -> list[float]:
    """The logprobs of these tokens, which are at the last positions."""
    return [position[token].logprob for token, position in zip(tokens, positions[-len(tokens) :], strict=True)]


def rescoring_gap(llm: LLM, rollouts: list[Rollout]) -> float:
    """Scores each rollout again as one prompt, from an empty cache."""
    llm.reset_prefix_cache()
    scored = llm.score([rollout.prompt + rollout.output for rollout in rollouts], use_tqdm=False)
    return max(
        abs(old - new)
        for rollout, result in zip(rollouts, scored, strict=True)
        for old, new in zip(rollout.logprobs, chosen(rollout.output, result.prompt_logprobs), strict=True)
    )


def accumulate_gradient(policy: Any, group: list[Rollout]) -> list[float]:
    """Returns how far the trainer's logprobs lie from the sampled ones."""
    rewards = torch.tensor([rollout.reward for rollout in group])
    if rewards.std() == 0:
        return []
    advantages = (rewards - rewards.mean()) / rewards.std()

    def padded(rows: list[list[Any]]) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)

    outputs, sampled = padded([one.output for one in group]), padded([one.logprobs for one in group])
    mask = padded([[True] * len(one.output) for one in group])
    tokens = padded([one.prompt + one.output for one in group])
    logits = policy(tokens[:, :-1], logits_to_keep=outputs.shape[1]).logits
    logprobs = logits.log_softmax(-1).gather(-1, outputs[..., None])[..., 0]
    ratio = (logprobs - sampled).exp()
    objective = torch.minimum(ratio * advantages[:, None], ratio.clamp(0.8, 1.2) * advantages[:, None])
    torch.autograd.backward(-(objective * mask).sum() / mask.sum())
    gaps: list[float] = (logprobs - sampled)[mask].abs().tolist()
    return gaps


def main(steps: int, dtype: str) -> None:
    policy = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.Adam(policy.parameters(), LEARNING_RATE)
    rng, began = random.Random(0), time.monotonic()
    with LLM(MODEL, dtype=dtype, seed=0, max_total_tokens=4096, weight_version=0) as llm:
        print("version  reward  rescoring gap  trainer gap (mean, max)  seconds")
        for step in range(steps):
            groups = sample(llm, rng)
            rollouts = [rollout for group in groups for rollout in group]
            mean_reward, gap = sum(rollout.reward for rollout in rollouts) / len(rollouts), rescoring_gap(llm, rollouts)

            gaps = [gap for group in groups for gap in accumulate_gradient(policy, group)]
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            llm.update_weights(policy.named_parameters(), weight_version=step + 1)

            trainer_gap = f"{sum(gaps) / len(gaps):.1e}, {max(gaps):.1e}" if gaps else "no gradient"
            print(
                f"{step:7}  {mean_reward:6.3f}  {gap:13g}  {trainer_gap:>23}  {time.monotonic() - began:7.0f}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--dtype", default="float32", help="the server's; bfloat16 rounds most small steps away")
    main(**vars(parser.parse_args()))

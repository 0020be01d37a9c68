"""The soak's random requests, and what must be the same in two answers to one of them."""

import hashlib
import json
import random
from dataclasses import dataclass

from support.client import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    TOKENS,
    fold,
    fold_frames,
)

ADAPTERS = "a", "b", "c"
CONDUCT = {"reads": 80, "leaves": 10, "stalls": 5, "invalid": 5}
WORDS = ["Sea", "weed", " tea", "Salt", " marsh", " is", " green", ".", "€", "🌊"]


@dataclass
class Case:
    route: str
    body: dict
    conduct: str
    chance: float  # for what its conduct leaves open
    answer: object = None


def random_case(rng):
    [conduct] = rng.choices(list(CONDUCT), CONDUCT.values())
    text = "".join(random.Random(rng.randrange(6)).choices(WORDS, k=30)[: rng.randrange(31)] + rng.choices(WORDS, k=3))
    length, alternatives = rng.choice([1, 4, 12, 40]), rng.choice([0, 2])
    sampling = {"n": rng.choice([1, 1, 1, 4]), "temperature": rng.choice([0, 0.7, 1])} | rng.choice(
        [{}, {"top_p": 0.8}, {"stop": ["e", "€"]}, {"presence_penalty": 1}, {"ignore_eos": True}]
    )
    if conduct == "stalls":  # more than the system's buffers hold
        length, alternatives, sampling = 150, 20, {"n": 4, "ignore_eos": True}
    seed, common = rng.randrange(2**40), {"stream": rng.random() < 0.5, "priority": rng.choice([0] * 8 + [-1, 1])}
    vllm = sampling | {"seed": seed, "max_tokens": length}
    shaped = {"regex": "[a-z]{3,9}"} if rng.random() < 0.1 and "ignore_eos" not in sampling else {}
    native = sampling | shaped | {"sampling_seed": seed, "max_new_tokens": length}
    scored = {"return_logprob": True, "top_logprobs_num": alternatives, "logprob_start_len": rng.choice([-1, 0])}
    messages, prompts = [{"role": "user", "content": text}], [text, text[::-1]][: rng.choice([1, 1, 2])]
    bodies = {
        COMPLETIONS: common | vllm | shaped | {"prompt": prompts, "logprobs": alternatives, "echo": rng.random() < 0.3},
        CHAT: common | vllm | shaped | {"messages": messages, "logprobs": True, "top_logprobs": alternatives},
        GENERATE: common | scored | {"text": prompts, "sampling_params": native},
        TOKENS: common | {"token_ids": list(text.encode()), "sampling_params": vllm | {"logprobs": alternatives}},
        "/tokenize": {"prompt": text},
        "/detokenize": {"tokens": list(text.encode())},
    }
    [route] = rng.choices(list(bodies), [10, 10, 10, 10, *[conduct != "stalls"] * 2])
    if "stream" in bodies[route] and rng.random() < 0.3:
        bodies[route]["lora_path" if route == GENERATE else "model"] = rng.choice(ADAPTERS)
    return Case(route, bodies[route], conduct, rng.random())


def spoiled(case):
    text = json.dumps(case.body)
    [source] = {"prompt", "messages", "text", "token_ids", "tokens"} & set(case.body)
    wrong = [json.dumps(case.body | change) for change in ({source: [10**9]}, {source: 5}, {"suffix": "x"})]
    options = [text[: len(text) // 2], "[" * 5000, "null", text.replace(":", "="), *wrong]
    return options[int(case.chance * len(options))].encode()


def essence(case, text):
    """What the promise covers of a response, whether or not it was streamed."""
    if not text.startswith("data: "):
        reply = json.loads(text)
    else:
        *frames, done, _ = text.split("\n\n")
        assert done == "data: [DONE]"
        events = [json.loads(frame.removeprefix("data: ")) for frame in frames]
        assert not any("error" in event for event in events), events[-1]
        reply = fold_frames(events, cumulative=True) if case.route == GENERATE else {"choices": fold(events)}
    if case.route == GENERATE:
        for one in reply:
            for name in "id", "cached_tokens", "e2e_latency":
                del one["meta_info"][name]
        return reply
    return reply.get("choices", reply)


def digest(case, text):
    """Floats are written with all their digits, so equal digests are equal bits."""
    return hashlib.sha256(json.dumps(essence(case, text), sort_keys=True).encode()).digest()

"""Speculation on against off, in alternation: for a stream and a group, where much repeats and where nothing does."""

import argparse
import statistics
import time
import uuid
from typing import Any, NamedTuple

from samebit import LLM, SamplingParams, StructuredOutputsParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGE = (
    "Martha kept the lighthouse on Skerry Point for thirty-one years. Each evening she climbed the ninety steps, wiped "
    "the salt from the glass and wound the clockwork that turned the lens. She wrote the weather in a green ledger, "
    "along with the name of every ship that passed, and on Sundays she rowed across the bay to buy flour, lamp oil and "
    "a newspaper. The village thought her odd, but the fishermen left crabs on her doorstep, because they knew whose "
    "lamp had brought them home. In the winter of the great storm, a wave broke the kitchen window and carried off her "
    "only chair. She stayed upstairs for three nights, turning the lens by hand after the chain had snapped, and ate "
    "nothing but biscuits. When the wind dropped, she counted seven boats safe in the harbour, which was all of them. "
    "An inspector came from the capital in the spring with a medal and a plan for an electric light that would need no "
    "keeper. She gave him tea, showed him the ledger and asked who would notice if a boat were late. He had no answer, "
    "and the plan lay in a drawer for another twelve years. Today the tower is a museum, where children may wind the "
    "clockwork for a penny and read her handwriting under glass. The last entry says that the sea was calm, that the "
    "swallows had come back early, and that somebody ought to paint the railings before they rusted through and "
    "let some careless visitor fall into the sea."
)
# The reply is begun for it, since a model this small would rather sum the passage up.
REWRITE = [
    {"role": "user", "content": f"Repeat this text word for word, but call her Agnes:\n\n{PASSAGE}"},
    {"role": "assistant", "content": "Agnes kept the lighthouse on"},
]
TRAVELS = "An account of my travels. Chapter one."
PROBLEMS = [
    "A farmer has 17 sheep and buys 3 more each week. How many has he after 6 weeks? Think step by step.",
    "Write a Python function `count_vowels(text)` that returns how many vowels a string has.",
    "A shirt costs $40 and is sold at 25% off. What is the new price? Show your work.",
    "Write a Python function that merges two sorted lists into one sorted list.",
    "Solve for y: 5y - 4 = 31. Explain each step.",
]
_WORDS = {"type": "string", "maxLength": 24}
_PERSON = {"name": _WORDS, "city": _WORDS, "age": {"type": "integer"}}
_ITEM = {"type": "object", "properties": _PERSON, "required": [*_PERSON], "additionalProperties": False}
PEOPLE = {"type": "array", "items": _ITEM, "minItems": 5, "maxItems": 5}


class Task(NamedTuple):
    prompts: list[str]  # one for each run
    sampling: dict[str, Any]


def tasks_for(tokenizer: Any) -> dict[str, Task]:
    def asking(question: str) -> str:
        turn = {"role": "user", "content": question}
        return str(tokenizer.apply_chat_template([turn], tokenize=False, add_generation_prompt=True))

    rewrite = tokenizer.apply_chat_template(REWRITE, tokenize=False, continue_final_message=True)
    whole = {"max_tokens": len(tokenizer.encode(PASSAGE)), "ignore_eos": True}
    noise = {"temperature": 2, "max_tokens": 48, "ignore_eos": True}  # many short runs, for a small difference
    problems, group = [*map(asking, PROBLEMS)], {"n": 8, "max_tokens": 512, "logprobs": 1}
    schema = {"structured_outputs": StructuredOutputsParams(json=PEOPLE), "temperature": 1, "max_tokens": 200}
    return {
        "rewrite": Task([rewrite] * 5, whole | {"temperature": 0}),
        "free-text": Task([TRAVELS] * 3, whole | {"temperature": 1}),
        "no-repeats": Task([TRAVELS] * 15, noise),
        "no-repeats-group": Task([TRAVELS] * 11, noise | {"n": 8}),
        "rollouts": Task(problems, group | {"temperature": 1}),
        "rollouts-0.6": Task(problems[:3], group | {"temperature": 0.6}),
        "schema": Task([asking("List five people as JSON, with name, city and age.")] * 5, schema),
    }


def speedup(speculating: LLM, plain: LLM, prompt: str, params: SamplingParams, plain_first: bool) -> tuple[float, int]:
    """How many times as fast speculation is, prefill included, and on how many output tokens."""
    seconds, outputs = {}, []
    for llm in (plain, speculating) if plain_first else (speculating, plain):
        uncached, start = {"prompt": prompt, "cache_salt": uuid.uuid4().hex}, time.perf_counter()
        [answer] = llm.generate(uncached, params, use_tqdm=False)
        seconds[llm] = time.perf_counter() - start
        outputs.append([(choice.token_ids, choice.cumulative_logprob) for choice in answer.outputs])
    assert outputs[0] == outputs[1], "speculation changed an output"
    return seconds[plain] / seconds[speculating], sum(len(tokens) for tokens, _ in outputs[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help="by their names in the output (default: all)")
    chosen = parser.parse_args().tasks
    with LLM(MODEL, max_total_tokens=8192) as on, LLM(MODEL, max_total_tokens=8192, disable_speculation=True) as off:
        tasks = tasks_for(off.get_tokenizer())
        if unknown := set(chosen) - set(tasks):
            parser.error(f"there is no task {min(unknown)}; choose from {', '.join(tasks)}")
        for name in chosen or tasks:
            prompts, sampling = tasks[name]
            warm_up: dict[str, Any] = sampling | {"max_tokens": 2, "seed": 0}
            speedup(on, off, prompts[0], SamplingParams(**warm_up), plain_first=True)
            runs = [
                speedup(on, off, prompt, SamplingParams(**sampling, seed=seed), plain_first=seed % 2 == 1)
                for seed, prompt in enumerate(prompts)
            ]
            ratios = sorted(ratio for ratio, _ in runs)
            print(
                f"{name}: {statistics.median(ratios):.2f}x with speculation ({ratios[0]:.2f} to {ratios[-1]:.2f}); "
                f"{len(runs)} runs of {statistics.mean(tokens for _, tokens in runs):.0f} tokens on average",
                flush=True,
            )


if __name__ == "__main__":
    main()

"""Speculation on against off, in alternation: where the output copies the prompt, repeats little, or is noise."""

import difflib
import statistics
import time
import uuid

from samebit import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUNS = 11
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


def main() -> None:
    with LLM(MODEL) as speculating, LLM(MODEL, disable_speculation=True) as plain:
        tokenizer = plain.get_tokenizer()
        length = len(tokenizer.encode(PASSAGE))
        tasks = {
            "rewrite": (tokenizer.apply_chat_template(REWRITE, tokenize=False, continue_final_message=True), 0),
            "free text": ("An account of my travels. Chapter one.", 1),
            "no repeats": ("An account of my travels. Chapter one.", 2),
        }
        for name, (prompt, temperature) in tasks.items():
            seconds: dict[LLM, list[float]] = {speculating: [], plain: []}
            for seed in range(RUNS):
                params = SamplingParams(max_tokens=length, temperature=temperature, seed=seed, ignore_eos=True)
                texts = set()
                for llm, times in [*seconds.items()][:: -1 if seed % 2 else 1]:
                    uncached, start = {"prompt": prompt, "cache_salt": uuid.uuid4().hex}, time.perf_counter()
                    texts.add(llm.generate(uncached, params, use_tqdm=False)[0].outputs[0].text)
                    times.append(time.perf_counter() - start)
                [text] = texts
            ratios = sorted(off / on for on, off in zip(*seconds.values(), strict=True))
            copied = difflib.SequenceMatcher(None, PASSAGE.split(), text.split(), autojunk=False).ratio()
            print(
                f"{name}: {statistics.median(ratios):.2f}x with speculation ({ratios[0]:.2f} to {ratios[-1]:.2f}), "
                f"prefill included; {params.max_tokens} tokens; {copied:.0%} of the words are the passage's"
            )


if __name__ == "__main__":
    main()

"""TRL's GRPOTrainer on SmolLM2-135M, with rollouts from samebit in bfloat16. The gap that TRL logs is 0 at every step.

The task is to add two digits, in few words. Install the extra `trl`, and run `.venv/bin/python examples/trl_grpo.py`.
"""

import argparse
import re
import tempfile
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from samebit import LLM
from samebit.integrations.trl import use_samebit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = {"role": "system", "content": "Answer with a number."}
LONGEST = 16  # tokens of an answer


def correct(completions: list[Any], completion_ids: list[list[int]], total: list[int], **_: Any) -> list[float]:
    """1 for an answer that is short, and whose last number is the sum."""
    return [
        float(len(ids) < LONGEST and re.findall(r"\d+", reply["content"])[-1:] == [str(expected)])
        for (reply,), ids, expected in zip(completions, completion_ids, total, strict=True)
    ]


def main(steps: int) -> None:
    pairs = [(a, b) for a in range(1, 10) for b in range(1, 10)]
    sums = [{"prompt": [SYSTEM, {"role": "user", "content": f"{a} + {b} ="}], "total": a + b} for a, b in pairs]
    with tempfile.TemporaryDirectory() as folder, LLM(MODEL, dtype="bfloat16", max_total_tokens=4096) as llm:
        args = GRPOConfig(
            folder,
            max_steps=steps,
            num_generations=8,
            per_device_train_batch_size=16,
            gradient_accumulation_steps=4,
            max_completion_length=LONGEST,
            learning_rate=3e-5,
            model_init_kwargs={"dtype": "float32"},  # the master weights
            logging_steps=1,
            save_strategy="no",
            use_cpu=not torch.cuda.is_available(),
        )
        trainer = GRPOTrainer(MODEL, correct, args, Dataset.from_list(sums))
        use_samebit(trainer, llm)
        trainer.train()

    print("step  reward  largest_gap")
    for line in trainer.state.log_history[:-1]:
        print(f"{line['step']:4}  {line['reward']:6.3f}  {line['sampling/sampling_logp_difference/max']:11.2g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    main(**vars(parser.parse_args()))

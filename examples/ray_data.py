"""Samples or scores a Parquet dataset on Ray. The result is the same file for any number of workers, even if some die.

The dataset has the columns `id`, an integer that is also the row's seed, and `prompt`. Run it with
`.venv/bin/python examples/ray_data.py prompts.parquet samples.parquet --workers 2`. It needs `ray[data]`.
"""

import argparse
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import ray.data

from samebit import LLM, RequestOutput, SamplingParams

BATCH, ROW_GROUP = 64, 4096  # rows that a worker takes at once, and that are written at once
SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "prompt": pa.string(),
        "text": pa.string(),
        "token_ids": pa.list_(pa.int32()),  # the output's, or with --score the prompt's
        "logprobs": pa.list_(pa.float64()),  # a prompt's first token has none
        "system_fingerprint": pa.string(),
    }
)


class Worker:
    """A Ray actor with an engine. A row's result depends on that row alone, so any worker may compute it, or again."""

    def __init__(self, model: str, threads: int, max_tokens: int, score: bool) -> None:
        self.llm, self.max_tokens, self.score = LLM(model, threads=threads), max_tokens, score

    def __call__(self, batch: pa.Table) -> pa.Table:
        ids, prompts = batch["id"].to_pylist(), batch["prompt"].to_pylist()
        if self.score:
            results = self.llm.score(prompts, use_tqdm=False)
        else:
            params = [SamplingParams(seed=row_id, max_tokens=self.max_tokens, logprobs=0) for row_id in ids]
            results = self.llm.generate(prompts, params, use_tqdm=False)
        return pa.Table.from_pylist(list(map(self.row, ids, results)), SCHEMA)

    def row(self, row_id: int, result: RequestOutput) -> dict[str, Any]:
        [choice] = result.outputs
        tokens = result.prompt_token_ids if self.score else choice.token_ids
        positions = (result.prompt_logprobs if self.score else choice.logprobs) or []
        return {
            "id": row_id,
            "prompt": result.prompt,
            "text": choice.text,
            "token_ids": tokens,
            "logprobs": [at[token].logprob if at else None for token, at in zip(tokens, positions, strict=True)],
            "system_fingerprint": choice.system_fingerprint,
        }


def write(results: ray.data.Dataset, target: Path) -> None:
    """Ray's own writer makes a file of each block, and the blocks differ from run to run."""
    results.context.execution_options.preserve_order = True
    rows = results.sort(["id", "prompt"])  # rows that are equal in both are equal in all
    unfinished = target.with_name(f"{target.name}.partial")
    with pq.ParquetWriter(unfinished, SCHEMA) as writer:
        for group in rows.iter_batches(batch_size=ROW_GROUP, batch_format="pyarrow"):
            writer.write_table(group.combine_chunks())  # or a page could end where a block did
    unfinished.replace(target)


def main(source: str, target: Path, model: str, workers: int, threads: int, max_tokens: int, score: bool) -> None:
    prompts = ray.data.read_parquet(source).select_columns(["id", "prompt"])
    batches = prompts.repartition(target_num_rows_per_block=BATCH).materialize()  # before the workers take every core
    results = batches.map_batches(
        Worker,
        fn_constructor_args=(model, threads, max_tokens, score),
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=threads,
        batch_size=BATCH,
        batch_format="pyarrow",
    )
    write(results.materialize(), target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a Parquet file, or a folder of them")
    parser.add_argument("target", type=Path, help="the Parquet file to write")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1, help="of each worker")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--score", action="store_true", help="give each prompt's logprobs, and sample nothing")
    main(**vars(parser.parse_args()))

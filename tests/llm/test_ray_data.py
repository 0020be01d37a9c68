"""examples/ray_data.py on a local Ray cluster."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from samebit import LLM, SamplingParams

from support.models import save, tiny_llama
from support.ray_cluster import local_ray

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples/ray_data.py"
IDS = random.Random(0).sample(range(10_000), 300)
PROMPTS = {row_id: "Salt marsh" + " tide" * (row_id % 7) for row_id in IDS}

# A process of its own, since Ray reads its settings only once in each.
DRIVER = """
import os, runpy, signal, sys, time
from pathlib import Path
import ray

_, path, model, fatal_id = sys.argv
here = Path.cwd()
exec(Path(path).read_text(), example := {"__name__": "example"})
Worker = example["Worker"]

def sign(name):
    "Notes this process in a folder, and says how many have done so."
    (here / name / str(os.getpid())).touch()
    return len(os.listdir(here / name))

class Paired(Worker):
    def __call__(self, batch):
        deadline = time.monotonic() + 300
        while sign("paired") < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        return super().__call__(batch)

class Doomed(Worker):
    def __call__(self, batch):
        results = super().__call__(batch)
        if int(fatal_id) in batch["id"].to_pylist() and sign("doomed") == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return results

ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=200 << 20)
for name, kind, workers in ("alone", Worker, 1), ("paired", Paired, 2), ("doomed", Doomed, 2):
    (here / name).mkdir()
    example.update(Worker=kind, ROW_GROUP=128)
    example["main"]("prompts.parquet", here / f"{name}.parquet", model, workers, threads=1, max_tokens=8, score=False)
sys.argv[1:] = ["prompts.parquet", "scores.parquet", "--model", model, "--score"]
runpy.run_path(path, run_name="__main__")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(save(tiny_llama(), tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def plain(folder):
    """The engine's samples and scores without Ray, by rising id."""
    prompts = [PROMPTS[row_id] for row_id in sorted(IDS)]
    params = [SamplingParams(seed=row_id, max_tokens=8, logprobs=0) for row_id in sorted(IDS)]
    with LLM(folder) as llm:
        return llm.generate(prompts, params), llm.score(prompts), llm.system_fingerprint


@pytest.fixture(scope="module")
def jobs(folder, tmp_path_factory):
    """The folder in which the driver has run."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    home = tmp_path_factory.mktemp("jobs")
    pq.write_table(pa.table({"prompt": list(PROMPTS.values()), "id": IDS, "other": IDS}), home / "prompts.parquet")
    command = [sys.executable, "-c", DRIVER, EXAMPLE, folder, str(IDS[len(IDS) // 2])]
    subprocess.run(command, cwd=home, env=os.environ | local_ray(home), check=True)
    return home


def columns_of(file):
    import pyarrow.parquet as pq

    return pq.read_table(file).to_pydict()


def chosen(positions):
    return [position and next(iter(position.values())).logprob for position in positions]


def test_the_samples_are_the_plain_engines(jobs, plain):
    samples, _, fingerprint = plain
    choices = [sample.outputs[0] for sample in samples]
    assert columns_of(jobs / "alone.parquet") == {
        "id": sorted(IDS),
        "prompt": [sample.prompt for sample in samples],
        "text": [choice.text for choice in choices],
        "token_ids": [choice.token_ids for choice in choices],
        "logprobs": [chosen(choice.logprobs) for choice in choices],
        "system_fingerprint": [fingerprint] * len(IDS),
    }


def test_the_scores_are_the_plain_engines(jobs, plain):
    _, scores, fingerprint = plain
    columns = columns_of(jobs / "scores.parquet")
    assert columns["token_ids"] == [score.prompt_token_ids for score in scores]
    assert columns["logprobs"] == [chosen(score.prompt_logprobs) for score in scores]
    assert set(columns["system_fingerprint"]) == {fingerprint}


def test_two_workers_write_the_same_file(jobs):
    assert len(os.listdir(jobs / "paired")) == 2
    assert (jobs / "paired.parquet").read_bytes() == (jobs / "alone.parquet").read_bytes()


def test_a_worker_that_is_killed_with_a_batch_changes_no_byte(jobs):
    assert len(os.listdir(jobs / "doomed")) == 2  # the one that died with that batch, and the one that did it again
    assert (jobs / "doomed.parquet").read_bytes() == (jobs / "alone.parquet").read_bytes()
